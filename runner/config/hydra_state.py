"""Hydra's global state: lent for a while, and set to what a job should see."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra.conf import HydraConf
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobRuntime, setup_globals
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.config.tree import escaped, put, select
from runner.errors import ConfigError
from runner.run_dir import SWEEP_FILE, read_record

if TYPE_CHECKING:
    from runner.config.spec import RunSpec


@contextmanager
def hydra_state(composed: DictConfig | None = None) -> Iterator[None]:
    """Inside, `HydraConfig.get()` is that of `composed`. After, all is as the caller, maybe a Hydra app, had it."""
    config, main = HydraConfig.instance(), GlobalHydra.instance()
    base, job = version.VersionBase.instance(), JobRuntime()
    before = config.cfg, base.version_base, main.hydra, job.conf
    try:
        version.setbase("1.3")
        setup_globals()
        job.conf = job.conf.copy()
        if composed is not None:
            config.set_config(composed)
        yield
    finally:
        config.cfg, base.version_base, main.hydra, job.conf = before


def job_config(spec: "RunSpec") -> DictConfig:
    """The spec's config with its `hydra` node, whose paths say where the run is now."""
    config = OmegaConf.create(escaped(spec.config) | {"hydra": HydraConf})
    with open_dict(config.hydra):
        del config.hydra["defaults"]
        config.hydra.merge_with(spec.hydra or _from_files(spec))
    hydra, directory = config.hydra, Path(spec.directory)
    hydra.runtime.output_dir, hydra.runtime.cwd = escaped(spec.directory), escaped(spec.home)
    sweep = next((parent for parent in directory.parents if (parent / SWEEP_FILE).exists()), None)
    if OmegaConf.is_missing(hydra.job, "num") and not spec.in_sweep:
        hydra.mode, hydra.run.dir = "RUN", escaped(spec.directory)
        return config
    top = sweep or directory.parent
    hydra.mode = "MULTIRUN"
    hydra.sweep.dir, hydra.sweep.subdir = escaped(str(top)), escaped(str(directory.relative_to(top)))
    if sweep and directory.name.isdigit() and "search" in read_record(sweep / SWEEP_FILE):
        # A trial is made from a plan that many share, and its directory has its number.
        if OmegaConf.select(hydra.job, "id") == str(OmegaConf.select(hydra.job, "num")):
            hydra.job.id = directory.name
        hydra.job.num, hydra.overrides.task = int(directory.name), spec.overrides
        style = hydra.job.config.override_dirname
        overrides = OverridesParser.create().parse_overrides(spec.overrides)
        hydra.job.override_dirname = get_overrides_dirname(overrides, style.exclude_keys, style.item_sep, style.kv_sep)
    return config


def _from_files(spec: "RunSpec") -> dict[str, Any]:
    """A format 1 run or plan has its `hydra` node only in hydra.yaml, and not even there without `output_subdir`."""
    texts = [text for name, text in spec.hydra_files.items() if Path(name).name == "hydra.yaml"]
    file = next(Path(spec.directory).glob("*/hydra.yaml"), None)
    try:
        stored = yaml.safe_load(texts[0] if texts else file.read_bytes() if file else "")
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read {file}: {error}\nRestore it from a copy, or delete it.") from error
    node = select(stored, "hydra", {"job": {"name": "runner"}, "overrides": {"task": spec.overrides}})
    put(node, "job.chdir", False)  # Whatever the file says, such a run began in its working directory.
    return node

"""Setting Hydra's global state for one job, so that `HydraConfig.get()` works in it, and restoring it afterwards."""

import copy
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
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
from omegaconf import DictConfig, OmegaConf, flag_override, open_dict

from runner.config.paths import enclosing_sweep
from runner.config.tree import escaped, put, select
from runner.errors import ConfigError
from runner.store.run_dir import SWEEP_FILE, read_record

if TYPE_CHECKING:
    from runner.config.spec import RunSpec

# The keys of Hydra's node that differ among a sweep's jobs. The rest is built once and cached.
_OF_ONE_JOB = {"job": ("id", "num", "override_dirname"), "runtime": ("output_dir", "cwd")}
_OF_ONE_JOB |= {"overrides": ("task", "hydra"), "run": ("dir",), "sweep": ("dir",)}


@contextmanager
def hydra_state(composed: DictConfig | None = None) -> Iterator[None]:
    """Make `HydraConfig.get()` return the node of `composed`. The caller may be a Hydra app, so restore its state."""
    config, main = HydraConfig.instance(), GlobalHydra.instance()
    base, job = version.VersionBase.instance(), JobRuntime()
    before = config.cfg, base.version_base, main.hydra, job.conf
    try:
        version.setbase("1.3")
        setup_globals()
        job.conf = job.conf.copy()
        if composed is not None:
            # What `set_config` does, without its slow copy of the node.
            node = composed.hydra
            OmegaConf.set_readonly(node, True)
            config.cfg = DictConfig({"hydra": node}, flags={"no_deepcopy_set_nodes": True})  # type: ignore[assignment]
            node._set_parent(composed)
        yield
    finally:
        config.cfg, base.version_base, main.hydra, job.conf = before


def job_config(spec: "RunSpec") -> DictConfig:
    """The spec's config with its `hydra` node, whose paths say where the run is now."""
    config = OmegaConf.create({})
    common = copy.deepcopy(spec.hydra or _from_files(spec))
    own = {
        part: {k: common[part].pop(k) for k in keys if k in common[part]}
        for part, keys in _OF_ONE_JOB.items()
        if part in common
    }
    with flag_override(config, "no_deepcopy_set_nodes", True):
        for key, value in escaped(spec.config).items():
            config[key] = pickle.loads(_section(pickle.dumps(value))) if isinstance(value, dict) else value
        config.hydra = pickle.loads(_hydra_node(pickle.dumps(common)))
    with open_dict(config.hydra):
        for part, values in own.items():
            for key, value in values.items():
                config.hydra[part][key] = value
    hydra, directory = config.hydra, Path(spec.directory)
    hydra.runtime.output_dir, hydra.runtime.cwd = escaped(spec.directory), escaped(spec.home)
    sweep = enclosing_sweep(directory)
    if OmegaConf.is_missing(hydra.job, "num") and not spec.in_sweep:
        hydra.mode, hydra.run.dir = "RUN", escaped(spec.directory)
        return config
    top = sweep or directory.parent
    hydra.mode = "MULTIRUN"
    hydra.sweep.dir, hydra.sweep.subdir = escaped(str(top)), escaped(str(directory.relative_to(top)))
    if sweep and directory.name.isdigit() and "search" in read_record(sweep / SWEEP_FILE):
        # A search's trials share one stored config, so a trial's number comes from its directory.
        if OmegaConf.select(hydra.job, "id") == str(OmegaConf.select(hydra.job, "num")):
            hydra.job.id = directory.name
        hydra.job.num, hydra.overrides.task = int(directory.name), spec.overrides
        style = hydra.job.config.override_dirname
        overrides = OverridesParser.create().parse_overrides(spec.overrides)
        hydra.job.override_dirname = get_overrides_dirname(overrides, style.exclude_keys, style.item_sep, style.kv_sep)
    return config


@lru_cache(maxsize=256)
def _section(content: bytes) -> bytes:
    """Unpickling a node is several times as quick as making it, and a sweep's jobs share most of theirs."""
    return pickle.dumps(OmegaConf.create(pickle.loads(content)))


@lru_cache(maxsize=64)
def _hydra_node(content: bytes) -> bytes:
    """Hydra's schema with this content, which a sweep's jobs share. Both are pickled, so no caller can change them."""
    node = OmegaConf.structured(HydraConf)
    with open_dict(node):
        del node["defaults"]
        node.merge_with(pickle.loads(content))
    return pickle.dumps(node)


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

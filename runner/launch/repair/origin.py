"""The record that a run began with, from its sweep's plan or from Hydra's files."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from runner.config.compose import CONF, resolve
from runner.config.paths import anchored
from runner.config.spec import RunSpec
from runner.config.tree import ABSENT, flatten, select
from runner.errors import ConfigError
from runner.store.run_dir import FORMAT, SWEEP_FILE, RunDir
from runner.store.sweep_record import StoredSweep

_RESOLVER = re.compile(r"\$\{[\w.]+:")


def first_record(run: RunDir, version: int | None) -> tuple[dict[str, Any], str]:
    """The record and the name of its source. `version` is the format of the run's checkpoints, if it has any."""
    if plan := _plan(run):
        fresh = RunSpec.from_record(str(run.path), plan).new_record()
        return {**fresh, **{key: value for key, value in plan.items() if key != "hydra_files"}}, "the sweep's plan"
    folder = next((file.parent for file in run.path.glob("*/hydra.yaml")), None)
    if folder is None:
        raise ConfigError("no checkpoint holds a copy, and there is no .hydra folder")
    try:
        return _from_hydra(run, folder, version), f"{folder.name}/"
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        raise ConfigError(f"no checkpoint holds a copy, and the files in {folder.name} cannot be read") from error


def _plan(run: RunDir) -> dict[str, Any] | None:
    path = run.path.resolve()
    if top := next((parent for parent in path.parents if (parent / SWEEP_FILE).exists()), None):
        sweep = StoredSweep(top)
        with suppress(ConfigError, ValueError):
            return sweep.plan(sweep.read()["jobs"].index(os.path.relpath(path, top)))
    return None


def _from_hydra(run: RunDir, folder: Path, version: int | None) -> dict[str, Any]:
    written = yaml.safe_load((folder / "config.yaml").read_bytes())
    hydra = yaml.safe_load((folder / "hydra.yaml").read_bytes())["hydra"]
    if not {"trainer", "log", "checkpoint", "launcher"} <= set(written):
        raise ConfigError(f"{folder.name}/config.yaml is damaged too")
    for key, value in flatten(written, lists=True).items():
        if isinstance(value, str) and _RESOLVER.search(value):
            raise ConfigError(f"{key} is {value} in {folder.name}/config.yaml, which may give another value today")
    # Each new format added a key that every later config has, so a missing key tells the format.
    added = {1: "trainer.val_batches", 2: "trainer.max_tokens", 3: "trainer.cuda_graphs", 4: "checkpoint.attributes"}
    version = next((old for old, key in added.items() if select(written, key) is ABSENT or version == old), FORMAT)
    is_first = version == 1
    config, links = resolve(OmegaConf.create(written))
    runtime = hydra["runtime"]
    sources = [source["path"] for source in runtime["config_sources"] if source["schema"] == "file"]
    spec = RunSpec(
        directory=str(run.path),
        config=anchored(config, runtime["cwd"]) if select(hydra, "job.chdir") and not is_first else config,
        links=links,
        choices={k: v for k, v in runtime["choices"].items() if v and not k.startswith("hydra/")},
        overrides=hydra["overrides"]["task"],
        command=["runner", *hydra["overrides"]["task"]],
        working_dir=runtime["cwd"],
        config_dirs=[path for path in dict.fromkeys(sources) if Path(path) != CONF],
        env={name: str(value) for name, value in hydra["job"]["env_set"].items()},
        hydra={} if is_first else {key: value for key, value in hydra.items() if key not in ("help", "hydra_help")},
    )
    if any("${" in value for value in spec.env.values()):
        raise ConfigError("hydra.job.env_set has an interpolation, which may give another value today")
    return {**spec.new_record(), "format": version}

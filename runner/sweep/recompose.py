"""Composing further jobs of a sweep from the config files that it stored."""

import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config.compose import Composer, composer, reusing
from runner.config.options import CONF
from runner.config.spec import CodeChoice, RunSpec
from runner.config.tree import ABSENT, escaped, flatten
from runner.errors import ConfigError, listed
from runner.store.provenance.copies import Copy, latest_copy, name_of, place_of
from runner.store.provenance.own import is_own
from runner.store.redaction import MASK
from runner.sweep.directory import SweepDir
from runner.sweep.launcher import job_spec
from runner.system.progress import counted

Pins = dict[tuple[str, str], object]  # by a key and what is written there, the value that it had in the sweep


def compose_further(
    sweep: SweepDir, jobs: list[RunSpec], further: list[list[str]], code: CodeChoice | None
) -> list[RunSpec]:
    first, new = jobs[0], []
    first.require_secrets()
    copy = None if code == "current" else latest_copy(sweep.path)
    with chdir(first.home), _composer(sweep, first, copy) as hydra, reusing(hydra.hydra.config_loader):

        def compose(overrides: list[str], number: int) -> DictConfig:
            config = hydra.compose([*first.hydra["overrides"]["hydra"], *overrides], RunMode.RUN)
            config.hydra.job.id = config.hydra.job.num = number
            config.hydra.sweep.dir = escaped(str(sweep.path))
            return config

        pins: Pins = {}
        for number in {str(job.choices): number for number, job in enumerate(jobs)}.values():
            pins |= _pins(sweep, jobs, jobs[number], compose(jobs[number].overrides, number))
        for index in counted(len(further), "Composing the jobs' configs"):
            try:
                config = compose(further[index], len(jobs) + index)
            except ConfigError as error:
                hint = "\nNew jobs use the sweep's copy of your config files. --current-code uses today's."
                raise ConfigError(f"{error}{hint if copy else ''}") from error
            for key, text in _written(config).items():
                if isinstance(text, str) and (key, text) in pins:
                    OmegaConf.update(config, key, escaped(pins[key, text]))
            new.append(replace(job_spec(config, sweep.path), config_dirs=first.config_dirs))
    return new


@contextmanager
def _composer(sweep: SweepDir, job: RunSpec, copy: Copy | None) -> Iterator[Composer]:
    """Hydra with the search path of the job, on which each of the user's folders is replaced by its copy."""
    folders: dict[str, list[str]] = {}
    for source in job.hydra["runtime"]["config_sources"]:
        if source["schema"] == "file" and source["path"] in job.config_dirs and Path(source["path"]) != CONF:
            real = os.path.realpath(source["path"])
            name = name_of(os.path.join(real, ""), job.working_dir)
            place = copy.path / place_of(name) if copy and is_own(real) else Path(job.home, name)
            if place.is_dir():
                folders.setdefault(source["provider"], []).append(str(place))
    main, project = folders.pop("main", [None])[0], folders.pop("project", None)
    home = Path(project[0]).parent if project else sweep.plans  # which has no conf/
    others = [folder for each in folders.values() for folder in each]
    with composer(others, main, job.hydra["job"]["config_name"], str(home)) as hydra:
        yield hydra


def _pins(sweep: SweepDir, jobs: list[RunSpec], job: RunSpec, again: DictConfig) -> Pins:
    """Compare a job with its config composed `again`, and refuse if the files now give something else.

    What a resolver such as `${now:}` or `${oc.env:}` gave all jobs is kept, and so is a secret that the copy masks.
    """
    written, today = _written(again), job_spec(again, sweep.path)
    before, after = flatten(job.config, lists=True), flatten(today.config, lists=True)
    alike = [flatten(other.config, lists=True) for other in jobs if other.choices == job.choices]
    pins: Pins = {}
    changed = []
    for key in (key for key in before | after if repr(before.get(key, ABSENT)) != repr(after.get(key, ABSENT))):
        text = str(written.get(key, "${" if key in after else ""))  # A key that is not written is in a linked node.
        is_shared = key in before and all(other.get(key) == before[key] for other in alike)
        if key not in before or not ("${" in text or (MASK in text and is_shared)):
            changed.append(key)
        elif is_shared and key not in today.links and key not in today.secrets and "${hydra:" not in text:
            pins[key, text] = before[key]
    if changed:
        raise ConfigError(
            f"The config files no longer give the config of {job.directory}: they differ in {listed(changed)}. New "
            "jobs would not be comparable. Restore the files, or run the further values as a new sweep."
        )
    return pins


def _written(config: DictConfig) -> dict[str, object]:
    leaves = flatten(OmegaConf.to_container(config), lists=True)
    return {key: value for key, value in leaves.items() if not key.startswith("hydra.")}

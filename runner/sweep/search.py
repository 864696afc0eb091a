"""An Optuna study whose trials are the jobs of a sweep. Trial N is job N."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import optuna
import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from runner.config.amend import amend
from runner.config.spec import RunSpec
from runner.config.tree import escaped
from runner.sweep.directory import SweepDir, objective, status_of, thaw


class Search:
    def __init__(self, sweep: SweepDir) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.sweep, self.plan = sweep, sweep.read()["search"]
        self.space = {key: _distribution(dimension) for key, dimension in self.plan["space"].items()}
        # The sweep's own lock is held, so the journal's can only be left from a kill.
        (sweep.path / "study.log.lock").unlink(missing_ok=True)
        self.study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(sweep.path / "study.log"))),
            study_name="runner",
            direction="maximize" if self.plan["mode"] == "max" else "minimize",
            load_if_exists=True,
        )

    def run(self, run_jobs: Callable[..., None]) -> None:
        like = [thaw(base, self.sweep.path) for base in self.plan["bases"].values()]
        run_jobs(self._jobs(), like, self._tell)

    def _jobs(self) -> Iterator[RunSpec]:
        planned = self.sweep.jobs()
        for trial in self.study.get_trials(states=[TrialState.RUNNING]):
            if trial.number >= len(planned):  # A kill came between asking for it and planning its job.
                yield self._plan(optuna.Trial(self.study, trial._trial_id))
            elif status_of(planned[trial.number]) == "finished":
                self._tell(planned[trial.number])
            else:
                yield planned[trial.number]
        while len(self.study.get_trials(deepcopy=False)) < self.plan["n_trials"]:
            # A seed for each trial: one for the study would repeat the first trials after a resume.
            seed = (self.plan["seed"] * 1_000_003 + len(self.study.get_trials(deepcopy=False))) % 2**32
            tpe = self.plan["sampler"] == "tpe"
            self.study.sampler = (optuna.samplers.TPESampler if tpe else optuna.samplers.RandomSampler)(seed=seed)
            yield self._plan(self.study.ask())

    def _plan(self, trial: optuna.Trial) -> RunSpec:
        values = {key: _suggest(trial, key.lstrip("+"), distribution) for key, distribution in self.space.items()}
        base = self.plan["bases"][json.dumps([values[key] for key in self.plan["groups"]])]
        settings = [f"{key}={value}" for key, value in values.items() if key not in self.plan["groups"]]
        spec = amend(thaw(base, self.sweep.path / str(trial.number)), settings)
        overrides = [*self.plan["fixed"], *(f"{key}={value}" for key, value in values.items())]
        content = {"config": escaped(spec.config), "overrides": overrides}
        files = {
            name: yaml.safe_dump(content[Path(name).stem], sort_keys=False) if Path(name).stem in content else text
            for name, text in spec.hydra_files.items()
        }
        spec = replace(spec, overrides=overrides, resume_overrides=[], hydra_files=files)
        self.sweep.add([spec])
        return spec

    def _tell(self, job: RunSpec) -> None:
        if status_of(job) == "interrupted":
            return
        number, value = int(Path(job.directory).name), objective(job)
        if value is not None:
            self.study.tell(number, value)
        elif status_of(job) != "not started":
            self.study.tell(number, state=TrialState.FAIL)


def _distribution(dimension: dict[str, Any]) -> BaseDistribution:
    if "choices" in dimension:
        return CategoricalDistribution(dimension["choices"])
    whole = type(dimension["low"]) is int and type(dimension["high"]) is int
    return IntDistribution(**dimension) if whole else FloatDistribution(**dimension)


def _suggest(trial: optuna.Trial, name: str, distribution: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(name, distribution.choices)
    suggest: Any = trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
    return suggest(name, distribution.low, distribution.high, step=distribution.step, log=distribution.log)

"""An Optuna study whose trials are the jobs of a sweep. Each trial has a job for each repeat, numbered in turn."""

import json
import logging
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
from runner.config.clock import Rung
from runner.config.spec import RunSpec
from runner.config.tree import escaped
from runner.store.run_dir import keep_damaged
from runner.sweep.directory import SweepDir, objective, status_of, thaw
from runner.sweep.halving import has_reached, mean_of, score

log = logging.getLogger(__name__)


class Search:
    def __init__(self, sweep: SweepDir) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.sweep, self.plan = sweep, sweep.read()["search"]
        self.space = {key: _distribution(dimension) for key, dimension in self.plan["space"].items()}
        # The sweep's own lock is held, so the journal's can only be left from a kill.
        (sweep.path / "study.log.lock").unlink(missing_ok=True)
        self.journal = sweep.path / "study.log"
        self.repeats: list[list[str]] = self.plan.get("repeats") or [[]]
        # A pruned search learns from the scores at the first rung, which are all that most trials ever have.
        factor = self.plan.get("prune_factor")
        self.rung = Rung(0, factor) if factor else None
        jobs, size = sweep.jobs(), len(self.repeats)
        self.trials = [jobs[first : first + size] for first in range(0, len(jobs), size)]
        self.to_run: set[str] = set()
        self.study = self._intact_study(len(self.trials)) or self._rebuilt_study(self.trials)

    def _open(self) -> optuna.Study:
        return optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(self.journal))),
            study_name="runner",
            direction="maximize" if self.plan["mode"] == "max" else "minimize",
            load_if_exists=True,
        )

    def _intact_study(self, trials: int) -> optuna.Study | None:
        """The study in the journal, or None if the journal is damaged or lacks one of the planned `trials`."""
        if not self.journal.exists():
            return None if trials else self._open()
        content = self.journal.read_bytes()
        if not content.endswith(b"\n"):  # Optuna passes over a torn last line, and then appends to it.
            return None
        try:
            for line in content.splitlines():
                json.loads(line)
            study = self._open()
        except (ValueError, KeyError, TypeError):
            return None
        drawn = [trial for trial in study.get_trials(deepcopy=False)[:trials] if len(trial.params) == len(self.space)]
        return study if len(drawn) == trials else None

    def _rebuilt_study(self, planned: list[list[RunSpec]]) -> optuna.Study:
        """Write a new journal. Each trial's values are in its jobs' plans, and its result in their directories."""
        kept = f", and is kept as {keep_damaged(self.journal).name}" if self.journal.exists() else ""
        self.journal.unlink(missing_ok=True)
        study = self._open()
        distributions = {key.lstrip("+"): distribution for key, distribution in self.space.items()}
        for jobs in planned:
            texts = [override.partition("=")[2] for override in jobs[0].overrides[-len(self.space) :]]
            params = {
                name: text if isinstance(distribution, CategoricalDistribution) else json.loads(text)
                for (name, distribution), text in zip(distributions.items(), texts, strict=True)
            }
            # `_jobs` tells the results of those that have finished.
            state = TrialState.FAIL if all(map(_has_failed, jobs)) else TrialState.RUNNING
            study.add_trial(optuna.trial.create_trial(state=state, params=params, distributions=distributions))
        log.warning(
            f"{self.journal} was damaged{kept}. Its {len(planned)} trials are rebuilt from their jobs. Lost: when "
            "each began and ended."
        )
        return study

    def run(self, run_jobs: Callable[..., None]) -> None:
        like = [thaw(base, self.sweep.path) for base in self.plan["bases"].values()]
        run_jobs(self._jobs(), like, self._tell)

    def is_complete(self) -> bool:
        trials = self.study.get_trials(deepcopy=False)
        return len(trials) >= self.plan["n_trials"] and all(trial.state.is_finished() for trial in trials)

    def _jobs(self) -> Iterator[RunSpec]:
        for trial in self.study.get_trials():
            is_open = trial.state == TrialState.RUNNING
            if trial.number >= len(self.trials):
                if is_open:  # A kill came between asking for it and planning its jobs.
                    yield from self._plan(optuna.Trial(self.study, trial._trial_id))
                continue
            jobs = [job for job in self.trials[trial.number] if not self._is_scored(job)]
            # A repaired job is interrupted. One that has failed is tried again only if the study has not heard of it.
            left = [
                job for job in jobs if status_of(job) == "interrupted" or (is_open and status_of(job) != "unreadable")
            ]
            if is_open and not jobs:
                self._tell(self.trials[trial.number][0])
            self.to_run.update(job.directory for job in left)
            yield from (replace(job, pause_at=self.rung) for job in left)
        while len(self.study.get_trials(deepcopy=False)) < self.plan["n_trials"]:
            # A seed for each trial: one for the study would repeat the first trials after a resume.
            seed = (self.plan["seed"] * 1_000_003 + len(self.study.get_trials(deepcopy=False))) % 2**32
            tpe = self.plan["sampler"] == "tpe"
            self.study.sampler = (optuna.samplers.TPESampler if tpe else optuna.samplers.RandomSampler)(seed=seed)
            yield from self._plan(self.study.ask())

    def _plan(self, trial: optuna.Trial) -> list[RunSpec]:
        values = {key: _suggest(trial, key.lstrip("+"), distribution) for key, distribution in self.space.items()}
        base = self.plan["bases"][json.dumps([values[key] for key in self.plan["groups"]])]
        settings = [f"{key}={value}" for key, value in values.items() if key not in self.plan["groups"]]
        jobs = []
        for number, repeat in enumerate(self.repeats, trial.number * len(self.repeats)):
            spec = amend(thaw(base, self.sweep.path / str(number)), [*repeat, *settings])
            overrides = [*self.plan["fixed"], *repeat, *(f"{key}={value}" for key, value in values.items())]
            content = {"config": escaped(spec.config), "overrides": overrides}
            files = {
                name: yaml.safe_dump(content[Path(name).stem], sort_keys=False) if Path(name).stem in content else text
                for name, text in spec.hydra_files.items()
            }
            jobs.append(replace(spec, overrides=overrides, resume_overrides=[], hydra_files=files, pause_at=self.rung))
        self.sweep.add(jobs)
        self.trials.append(jobs)
        self.to_run.update(job.directory for job in jobs)
        return jobs

    def _is_scored(self, job: RunSpec) -> bool:
        return has_reached(job, self.rung) if self.rung else status_of(job) == "finished"

    def _tell(self, job: RunSpec) -> None:
        """Once all jobs of this job's trial have ended, tell the study the mean of their scores."""
        self.to_run.discard(job.directory)
        number = int(Path(job.directory).name) // len(self.repeats)
        jobs = self.trials[number]
        if any(each.directory in self.to_run or not (self._is_scored(each) or _has_failed(each)) for each in jobs):
            return
        value = mean_of([score(each, self.rung) if self.rung else objective(each) for each in jobs])
        self.study.tell(number, value, TrialState.FAIL if value is None else None, skip_if_finished=True)


def _has_failed(job: RunSpec) -> bool:
    return status_of(job) in ("failed", "diverged")


def _distribution(dimension: dict[str, Any]) -> BaseDistribution:
    if "choices" in dimension:
        return CategoricalDistribution(dimension["choices"])
    whole = type(dimension["low"]) is int and type(dimension["high"]) is int
    return IntDistribution(**dimension) if whole else FloatDistribution(**dimension)


def _suggest(trial: optuna.Trial, name: str, distribution: Any) -> object:
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(name, distribution.choices)
    suggest: Any = trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
    return suggest(name, distribution.low, distribution.high, step=distribution.step, log=distribution.log)

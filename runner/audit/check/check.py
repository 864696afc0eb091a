"""The short run that all checks look at, and its resume."""

import copy
import gc
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import nn

from runner.assembly.assemble import Assembly
from runner.audit.check.inspection import Inspection
from runner.audit.check.resume import Steps, compare
from runner.audit.check.verdict import NAMES, Checks, Finding, Verdict
from runner.audit.rerun import on_one_machine, raise_unless_done
from runner.audit.session import Job, RerunSession
from runner.checkpoint.files import read_checkpoint
from runner.config.names import builtin_value, is_own
from runner.config.spec import RunSpec
from runner.config.tree import put, under
from runner.engine.trainer import Trainer
from runner.errors import ConfigError, RunError
from runner.introspection.state.trials import remember_attributes, trials_undone
from runner.launch.session import Session
from runner.launch.signals import StopSignals
from runner.launch.start import launch
from runner.parallel.hardware import device_type
from runner.store.run_dir import RunDir
from runner.system.processes import under_torchrun

log = logging.getLogger(__name__)
STEPS = 4
_SHORT = {"trainer.compile": False, "checkpoint.every_steps": STEPS // 2, "checkpoint.keep": STEPS}
_SHORT |= {"checkpoint.sharded": False, "log.layers": False}


@dataclass
class _Outcome:
    """What the short run leaves."""

    verdicts: dict[str, Verdict] = field(default_factory=dict)
    spec: RunSpec | None = None  # with what a LightningModule has decided
    steps: int = 0
    has_diverged: bool = False


@dataclass
class _Resumed(RerunSession):
    def _doubts(self, trainer: Trainer) -> list[str]:
        return []  # The comparison shows what comes of them.


@dataclass
class _Unbroken(_Resumed):
    outcome: _Outcome = field(kw_only=True)

    def train(self, stop: StopSignals) -> int:
        # The run's warnings are of use here. What users' code prints must not get into the JSON.
        self.console.to_stderr, self.console.has_bar = True, False
        self.console.addFilter(lambda record: record.levelno >= logging.WARNING)
        with redirect_stdout(sys.stderr):
            return Session.train(self, stop)

    def _run(self, assembly: Assembly, trainer: Trainer, stop: StopSignals, deadline: float) -> int:
        experiment, outcome, inspection = assembly.experiment, self.outcome, Inspection(assembly)
        total, facts, data = experiment.clock.total_steps, experiment.facts.known, self.data.record()
        self.run.update(**self.spec.to_record())  # with what a LightningModule has decided, such as the batch size
        self.run.update(total_steps=total, facts=facts, data=data, world_size=1, threads=self.threads)
        if code := super()._run(assembly, trainer, stop, deadline):
            return code
        if not inspection.batches:
            raise ConfigError(f"The run stops before its first step: {trainer.stop_reason}")
        outcome.spec, outcome.steps = self.spec, trainer.run.step
        outcome.has_diverged = outcome.steps not in dict(self.run.checkpoint_files())
        outcome.verdicts = inspection.verdicts(outcome.has_diverged)
        return 0


class _SavingSteps(Steps):
    def attach(self, assembly: Assembly, job: Job) -> None:
        super().attach(assembly, job)
        self.trainer.checkpoints.only_after = None


def check(make_spec: Callable[[str], RunSpec]) -> Checks:
    """`make_spec` gives the run for a directory."""
    if under_torchrun():
        raise ConfigError("runner check uses one process. Run it without torchrun.")
    with TemporaryDirectory(prefix="runner-") as scratch:
        spec, outcome, steps = _short(make_spec(str(Path(scratch, "run")))), _Outcome(), _SavingSteps()
        _launch(spec, partial(_Unbroken, job=Job(0, STEPS, steps, True, [], set()), outcome=outcome))
        found = outcome.verdicts
        if not outcome.has_diverged:
            found["resume"] = _resume(outcome, steps)
        elif found["first_loss"].passed is not False:
            found["first_loss"] = Verdict(
                False,
                f"The run diverges within {STEPS} steps. Look for NaN in the data, or lower optimizer.lr. "
                "debug=anomaly names the sample or the layer.",
            )
    untried = Verdict(None, "The run has diverged, so this was not tried.")
    return Checks([Finding(name, *found.get(name, untried)) for name in NAMES])


def _short(spec: RunSpec) -> RunSpec:
    settings, config = spec.settings, copy.deepcopy(spec.config)
    if settings.debug.mode:
        raise ConfigError("debug: check makes no run to debug. Leave it out.")
    if settings.launcher.nproc not in ("auto", 1) or settings.launcher.max_nodes != 1:
        log.info("check takes the whole batch on one device. If that does not fit, lower loader.batch_size.")
    on_one_machine(config, ranks=1)
    for key, value in _SHORT.items():
        if not is_own(config, key):
            put(config, key, value)
    config["logger"] = {"_target_": None}
    secrets = {key: reference for key, reference in spec.secrets.items() if not under(key, "logger")}
    return replace(spec, config=config, secrets=secrets, from_python=True)


def _resume(outcome: _Outcome, unbroken: Steps) -> Verdict:
    assert outcome.spec
    run, resumed, start = RunDir(outcome.spec.directory), Steps(), STEPS // 2
    if outcome.steps <= start:
        return Verdict(None, f"The run ends after {outcome.steps} step(s), too soon to resume it.")
    last = dict(run.checkpoint_files())[outcome.steps]
    expected = last.rename(run.path.parent / last.name)
    if device_type(outcome.spec.settings) != "cpu":
        gc.collect()  # The first model may fill the device.
    try:
        job = Job(start, outcome.steps, resumed, True, [], set())
        _launch(replace(outcome.spec, resume=True), partial(_Resumed, job=job))
    except (ConfigError, RunError) as error:
        return Verdict(False, f"A resume at step {start} fails. {error}")
    if not last.exists():
        return Verdict(False, f"After a resume at step {start} the run diverges or stops, which it does not otherwise.")
    return compare(unbroken, resumed, read_checkpoint(expected), read_checkpoint(last))


def _launch(spec: RunSpec, session: Callable[..., Session]) -> None:
    with _attributes_kept(spec.objects, builtin_value(spec.config, "data.live")):
        raise_unless_done(launch(replace(spec, session=session), guest=True), "The short run failed.")


@contextmanager
def _attributes_kept(objects: Mapping[str, object], is_live: bool) -> Iterator[None]:
    """Given objects are as new for the resume, as they would be in a new process, and for their owner afterwards."""
    data = [each for key, each in objects.items() if under(key, "data") and not (is_live and key == "data.train")]
    others = [each for each in objects.values() if not any(each is dataset for dataset in data)]
    model = objects.get("model")
    with trials_undone(others, data):
        restore = remember_attributes(model if isinstance(model, nn.Module) else nn.Module())
    try:
        yield
    finally:
        restore()

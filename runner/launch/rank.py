"""Runs one rank, however it was started, and reports how it ended."""

import logging
import os
import re
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch
from torch.distributed import DistError

from runner.config.settings import TrainerSettings
from runner.config.spec import RunSpec
from runner.errors import ConfigError, Diverged, RunError, first_line, own_frames, traceback_text
from runner.launch.announce import how_to_resume
from runner.launch.outcome import EXIT_BYSTANDER, Outcome, first_to_fail, record_end
from runner.launch.ownership import await_release, claimed
from runner.launch.rendezvous import NotConnected, agree_on_directory, joined, leave, note_directory
from runner.launch.session import Session
from runner.launch.signals import StopSignals
from runner.launch.watchdog import Watchdog
from runner.mirror.client import run_mirrored
from runner.parallel.agreement import FailedElsewhere
from runner.stats.console import logging_to_console
from runner.store.run_dir import RunDir, show_life
from runner.system.processes import EXIT_OUT_OF_TIME, under_torchrun
from runner.system.streams import outlasting_reader

log = logging.getLogger(__name__)
# Gloo raises a plain RuntimeError, which names the line of its source that it comes from.
_GLOO_TRANSPORT = re.compile(r"\bgloo/transport/[\w/]+\.(cc|h):\d+\]")
_HINTS = {
    "Expected to have finished reduction": "With unused parameters, set trainer.find_unused_parameters=true.",
    "requires closure": "To give the optimizer a closure, set optimizer.closure=true.",
    "view size is not compatible": "If the model calls .view() on an image, set trainer.channels_last=false.",
    "mixed torch.Tensor and DTensor": (
        "Under FSDP a block's weights are shards outside its own forward. "
        'Use `weight.full_tensor(grad_placements=[Partial("avg")])`, with Partial from torch.distributed.tensor.'
    ),
}


def run_rank(
    spec: RunSpec, supervised: bool = False, guest: bool = False, exit_code: int = 1, elastic: bool = False
) -> Outcome:
    """`guest`: the process is a user's script or notebook, which goes on afterwards.

    `exit_code` is the process's if a hung read leaves no way to return. `elastic`: the agent goes on after a stop
    or the loss of another rank, so it is for the agent to record how the run ends.
    """
    follower = under_torchrun() and os.environ["RANK"] != "0"
    with outlasting_reader(), StopSignals(supervised, guest) as stop, logging_to_console(quiet=follower) as console:
        try:
            with joined(spec.settings) as group, ExitStack() as hold:
                directory, restarted = agree_on_directory(spec.directory, group)
                spec, run = replace(spec, directory=directory), RunDir(directory)
                with group.together():
                    if group.leader:
                        if restarted or (elastic and spec.resume):
                            await_release(run, spec.settings.launcher.timeout_minutes)
                        hold.enter_context(claimed(run, spec, spec.resume or restarted))
                        if not spec.session:  # A replay or a check has the run's config, and is not the run.
                            check = not (spec.in_sweep or restarted)  # An outage must not end what is under way.
                            hold.enter_context(run_mirrored(spec, not (spec.resume or restarted), check))
                note_directory(directory)
                session = (spec.session or Session)(spec, run, group, console, elastic=elastic)
                with spec.surroundings(), _watchdog(session, None if guest else exit_code):
                    outcome = replace(_train_and_report(session, stop), directory=directory)
                if group.leader:
                    run.mark_out_of_time(outcome.code == EXIT_OUT_OF_TIME)
        except (ConfigError, RunError) as error:
            refused = isinstance(error, ConfigError)
            if not spec.from_python and (not refused or os.environ.get("LOCAL_RANK", "0") == "0"):
                console.quiet = False
                log.error(error)
            outcome = Outcome(2 if refused else 1, crashed=not refused, message=str(error), cause=error)
            if elastic and isinstance(error, NotConnected):
                outcome = replace(outcome, code=EXIT_BYSTANDER)
        except RuntimeError as error:
            if not (elastic and _lost_peer(error)):
                raise
            outcome = _stand_by(error)
        if not outcome.crashed:
            leave()
        return outcome


def _watchdog(session: Session, exit_code: int | None) -> Watchdog:
    """`exit_code` is None in a user's script or notebook, which runner never ends."""

    def moved() -> None:
        if session.group.leader:
            show_life(session.run.path)

    def stuck(message: str) -> None:
        if exit_code is None:
            log.error(f"{message}\nThe read cannot be interrupted, so end this process yourself.")
            return
        _report(session, RunError(message))
        os._exit(exit_code)

    def quiet(stacks: str) -> None:
        with suppress(OSError), session.run.log.open("a", encoding="utf-8") as file:
            file.write(f"Rank {session.group.rank} has been {stacks}")

    return Watchdog(session.spec.settings.launcher.timeout_minutes, session.group.size, moved, stuck, quiet)


def _train_and_report(session: Session, stop: StopSignals) -> Outcome:
    """Train, and record how it ended. A refusal before the first step is raised, and on every rank."""
    run, leader = session.run, session.group.leader
    try:
        return Outcome(session.train(stop))
    except Diverged as error:  # Every rank sees the same loss.
        if leader:
            _show(session, f"Diverged. {error}")
            record_end(run, "diverged", str(error))
        return Outcome(1, message=str(error), cause=error)
    except (Exception, SystemExit) as error:
        if isinstance(error, ConfigError) and not session.started:
            if leader and session.spec.in_sweep:
                record_end(run, "failed", str(error))
            raise
        if session.elastic and session.group.size > 1 and (_lost_peer(error) or isinstance(error, FailedElsewhere)):
            return _stand_by(error)
        return Outcome(1, crashed=True, message=_report(session, error), cause=error)


def _lost_peer(error: BaseException) -> bool:
    return isinstance(error, DistError) or (type(error) is RuntimeError and bool(_GLOO_TRANSPORT.search(str(error))))


def _stand_by(error: BaseException) -> Outcome:
    log.warning(f"rank {os.environ['RANK']}: {first_line(error)}")
    time.sleep(2)  # If the cause is on this node, it must be the first exit that the agent sees.
    return Outcome(EXIT_BYSTANDER, crashed=True, message=str(error))


def _report(session: Session, error: BaseException) -> str:
    group, run = session.group, session.run
    known = isinstance(error, ConfigError | RunError)
    for hint in [] if known else _hints(error, session):
        error.add_note(hint)  # A note reaches a caller in Python too.
    text = f"{error}{own_frames(error)}" if known else traceback_text(error)
    if group.size > 1:
        text = f"rank {group.rank}: {text}"
        lost = _lost_peer(error)
        if lost or isinstance(error, FailedElsewhere):
            # Another rank is probably the cause. Give it time to report and to exit first.
            time.sleep(2)
        if lost:
            text = f"rank {group.rank} lost contact with another rank, which may have been killed: {error}"
            text += own_frames(error)
    if group.size == 1 or first_to_fail(run):
        if run.exists():
            session.console.open_if_possible(run.log)
        _show(session, text)
        if run.exists():
            record_end(run, "failed", text)
        if session.saved_step is not None:
            session.console.quiet = False
            log.info(f"Saved after {session.saved_step} steps. Once that is fixed, to continue:")
            log.info(how_to_resume(session.spec, run.path))
    return text


def _hints(error: BaseException, session: Session) -> list[str]:
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
        return [_memory_hint(session.spec.settings.trainer, session.started)]
    return [hint for symptom, hint in _HINTS.items() if symptom in str(error)]


def _memory_hint(trainer: TrainerSettings, started: bool) -> str:
    from runner.engine.fitting import NOTHING_FITS, SMALLER_PASS, SMALLER_STATE

    if trainer.accumulate == "auto" and not started:
        return f"The model does not fit in memory even with one sample. {NOTHING_FITS}"
    if trainer.accumulate == "auto":
        return f"Smaller passes would not help, because memory ran out outside them. Try {SMALLER_STATE}."
    more = "Raise trainer.slices" if trainer.slices else "Raise trainer.accumulate"
    auto = "" if trainer.slices or trainer.parallel == "fsdp" or trainer.sync_batch_norm else ", or set it to auto,"
    return f"{more}{auto} to split each batch into smaller passes. Or try {SMALLER_PASS}."


def _show(session: Session, text: str) -> None:
    """Logs an error. A caller in Python gets it as an exception, so then it goes to train.log only."""
    session.console.quiet = session.spec.from_python
    log.error(text)

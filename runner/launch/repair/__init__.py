"""Mending the files of a run that a crash has torn, before it is resumed."""

import logging
from contextlib import nullcontext

from runner.errors import ConfigError
from runner.launch.repair.losses import mend_losses, mended_losses
from runner.launch.repair.metrics import mend_metrics, mended_rows
from runner.store.run_dir import RunDir, Torn, locked, refuse_running
from runner.system.processes import under_torchrun

log = logging.getLogger(__name__)


def repair(run: RunDir) -> None:
    """Mend a torn run.json, metrics.jsonl and losses.bin, and say what was lost. A whole run is only read."""
    try:
        if not run.exists():
            return
        if not under_torchrun():
            refuse_running(run.path)
        if mended_rows(run) is None and mended_losses(run) is None:
            return
    except Torn:
        pass
    # Torchrun's ranks all write the same, and none trains before all are done.
    with nullcontext() if under_torchrun() else locked(run.path):
        try:
            run.read()
        except Torn:
            from runner.launch.repair.record import mend_record

            log.warning(mend_record(run))
        for mend in (mend_metrics, mend_losses):  # The losses are checked against the mended rows.
            if story := mend(run):
                log.warning(story)


def repaired(run: RunDir) -> bool:
    """`repair` for a job of a sweep, whose other jobs go on without it."""
    try:
        repair(run)
    except ConfigError as error:
        log.warning(f"A job is skipped. {error}")
        return False
    return True

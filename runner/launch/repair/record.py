"""Rebuilding run.json from a checkpoint's copy of it, or else from what the run began with."""

import json
import re
from contextlib import suppress
from typing import Any, cast

from runner.checkpoint.files import Damaged, read_checkpoint
from runner.errors import ConfigError
from runner.launch.repair.origin import first_record
from runner.store.record import RunRecord
from runner.store.run_dir import RunDir, check_format, keep_damaged, read_record, timestamp
from runner.system.files import finite

_START = re.compile(r"^(\d+) steps, (\d+) an epoch; (\d+) x .*, (\d+) threads each", re.MULTILINE)
_OVERRIDES = re.compile(r"^Overrides from here on: (.*)$", re.MULTILINE)
_ITER = re.compile(r'^json_stats: .*"iter": (\d+)', re.MULTILINE)


def mend_record(run: RunDir) -> str:
    """Return what to tell the user. Nothing is written unless the config is certain."""
    if run.cleaned.exists():
        text, kept = read_checkpoint(run.cleaned)["record"], keep_damaged(run.record_file)
        run.write(json.loads(text))
        return f"{run.record_file} was damaged, and is kept as {kept.name}. It is restored from {run.cleaned.name}."
    history = run.log.read_text(encoding="utf-8", errors="replace") if run.log.exists() else ""
    record, source, newest = _from_checkpoints(run)
    step = newest["step"] if newest else 0
    try:
        if not newest and run.weights.exists():
            raise ConfigError(f"no checkpoint is left, and training again would write over {run.weights.name}")
        if record:
            lost = "how the run ended, and any resume since that checkpoint"
        else:
            record, source = first_record(run, newest["format"] if newest else None)
            record |= _logged_shape(history, record)
            lost = "how and when the run began and ended, its resumes, and the versions, code and data that it had"
        recorded = sum(bool(resume["overrides"]) for resume in record["resumes"])
        later = _OVERRIDES.findall(history)[recorded:]
        if not newest or source != newest["name"]:
            _refuse_if_changed(history, later, step, record["config"]["log"]["period"])
    except ConfigError as error:
        raise ConfigError(
            f"{run.record_file} is damaged, and cannot be rebuilt: {error}.\nRestore it from a copy"
            + (f", or start a new run from these weights with init_from={newest['path']}" if newest else ".")
        ) from error
    state = newest["state"] if newest else {}
    progress, monitor = state.get("run", {}), state.get("monitor", {})
    # Never "finished": the resume that follows scores the test and writes the final weights, if no step is left.
    record |= {"status": "interrupted", "error": None, "ended": timestamp(), "step": step}
    record |= {"metrics": finite(progress.get("metrics", {})), "stop_reason": progress.get("stop_reason")}
    record["best"] = {"value": monitor["best"], "step": monitor["best_step"]} if monitor.get("best_step") else None
    kept = keep_damaged(run.record_file)
    run.write(cast(RunRecord, record))
    again = f" These overrides are lost, so give them again: {' '.join(later)}" if later else ""
    return (
        f"{run.record_file} was damaged, and is kept as {kept.name}. It is rebuilt from {source}, at step {step}. "
        f"Lost: {lost}.{again}"
    )


def _from_checkpoints(run: RunDir) -> tuple[dict[str, Any] | None, str, dict[str, Any] | None]:
    """The newest whole copy of the record, the file that has it, and the checkpoint that a resume will take."""
    newest = None
    for path in [*(path for _, path in run.checkpoint_files()), *filter(lambda path: path.exists(), [run.best])]:
        try:
            content = read_checkpoint(path)
        except Damaged:  # The resume says so.
            continue
        if newest is None and path != run.best:
            state = {name: content["state"][name] for name in ("run", "monitor") if name in content["state"]}
            newest = {key: content[key] for key in ("format", "step")} | {"state": state, "path": path}
            newest["name"] = path.name
        with suppress(ValueError):  # It was torn while the run went on, or the checkpoint has none.
            record = json.loads(content.get("record", ""))
            check_format(record["format"], path)
            if run.shared_record.exists() and content["step"] <= (own := read_record(run.shared_record))["step"]:
                record = own  # Another job wrote that checkpoint.
            return record, path.name, newest
    return None, "", newest


def _logged_shape(history: str, record: dict[str, Any]) -> dict[str, Any]:
    """The run's length and its counts of ranks and threads, from train.log. An exact resume needs those counts."""
    if not (starts := _START.findall(history)):
        return {}
    shape = dict(zip(("total_steps", "steps_per_epoch", "world_size", "threads"), map(int, starts[-1]), strict=True))
    return shape | {"provenance": {"versions": {"torch": "unknown"}} | record["provenance"]}


def _refuse_if_changed(history: str, later: list[str], step: int, period: int) -> None:
    if later:
        raise ConfigError(f"a resume changed the config ({' '.join(later)}), and no checkpoint holds the new one")
    reached = max(map(int, _ITER.findall(history)), default=-1)
    if step and ("\0" in history or "\ufffd" in history or not _START.search(history) or reached + period < step - 1):
        raise ConfigError("train.log is damaged too, so a resume may have changed the config")

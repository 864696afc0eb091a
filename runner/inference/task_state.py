"""Giving a stored run's task the state that it had with the weights."""

import logging
from typing import Any

import torch
from torch import nn

from runner.checkpoint.files import Damaged, newest_checkpoint, read_checkpoint
from runner.introspection.members import methods
from runner.protocols import Stateful
from runner.store.run_dir import RunDir
from runner.tensors.copies import load_on_device

log = logging.getLogger(__name__)


def restore_task(task: Any, run: RunDir, best: bool, device: torch.device) -> None:
    """Call it after `prepare`, as a resume does. No checkpoint is read for a task without state."""
    if "load_state_dict" not in methods(Stateful, task) or (isinstance(task, nn.Module) and not task.state_dict()):
        return
    content = _checkpoint(run, best)
    if content is not None and "task" in content["state"]:
        load_on_device(task, "task", content, device)
    else:
        log.warning(
            f"{run.checkpoints} holds no state of the task for these weights, so the task starts in its initial "
            "state. Results that depend on its state_dict() are not the run's."
        )


def _checkpoint(run: RunDir, best: bool) -> dict[str, Any] | None:
    """The one that `run_weights` reads, or the one of the step at which the final weights were written."""
    if best:
        return read_checkpoint(run.best)
    record = run.read()
    if not (record["status"] == "finished" and run.weights.exists()):
        return newest_checkpoint(run)[0]
    last = [path for step, path in run.checkpoint_files() if step == record["step"]]
    for path in filter(lambda path: path.exists(), [*last, run.best]):
        try:
            if (content := read_checkpoint(path))["step"] == record["step"]:
                return content
        except Damaged as error:
            log.warning(f"Passing over a checkpoint: {error}")
    return None

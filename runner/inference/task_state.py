"""Giving a stored run's task and model the state that they had beside the weights."""

import logging
from typing import Any

from torch import nn

from runner.assembly.attributes import watch_attributes
from runner.assembly.experiment import Components
from runner.checkpoint.files import Damaged, newest_checkpoint, read_checkpoint
from runner.checkpoint.portable import Portable
from runner.checkpoint.saving import ATTRIBUTES
from runner.config.tree import under
from runner.errors import listed
from runner.introspection.members import methods
from runner.parallel.group import Group
from runner.protocols import Stateful
from runner.store.run_dir import RunDir
from runner.tensors.copies import ON_HOST, load_on_device

log = logging.getLogger(__name__)


def restore_state(components: Components, run: RunDir, best: bool, group: Group) -> None:
    """Call it after `prepare`, as a resume does. No checkpoint is read for a task and a model without such state."""
    task, (has_state, names) = components.task, _expected(components, run)
    if not (has_state or names):
        return
    content = _checkpoint(run, best) or {"state": {}}
    if has_state and "task" in content["state"]:
        load_on_device(Portable(task, "task", group.device), "task", content, group.device)
    elif has_state:
        log.warning(
            f"{run.checkpoints} holds no state of the task for these weights, so the task starts in its initial "
            "state. Results that depend on its state_dict() are not the run's."
        )
    if names and content["state"]:
        attributes = watch_attributes(components, {"task": task}, group)
        attributes.load_state_dict(content["state"].get(ATTRIBUTES, {}), to_train=False)
        attributes.finish_loading()
    elif names:
        log.warning(
            f"{run.checkpoints} has no checkpoint of these weights, so {listed(names)} keep their initial values. "
            "Results that depend on them are not the run's."
        )


def state_beside_weights(components: Components, run: RunDir, best: bool) -> dict[str, Any] | None:
    """What `restore_state` reads of a checkpoint, for another run to start from. None if it reads nothing."""
    if not (any(_expected(components, run)) and (content := _checkpoint(run, best))):
        return None
    state = {name: part for name, part in content["state"].items() if name in ("task", ATTRIBUTES)}
    return {name: content[name] for name in ("format", ON_HOST) if name in content} | {"state": state}


def _expected(components: Components, run: RunDir) -> tuple[bool, list[str]]:
    """Whether the task has a state, and the attributes of the task and the model that have changed."""
    task, found = components.task, run.read().get("attributes")
    has_state = "load_state_dict" in methods(Stateful, task) and (not isinstance(task, nn.Module) or task.state_dict())
    names = [name for name in (found["saved"] + found["unsaved"] if found else ()) if under(name, "model", "task")]
    return bool(has_state), names


def _checkpoint(run: RunDir, best: bool) -> dict[str, Any] | None:
    """The one that `run_weights` reads, or the one of the step at which the final weights were written."""
    if best:
        return read_checkpoint(run.best)
    if run.cleaned.exists():
        return read_checkpoint(run.cleaned)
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

"""Buffers and a task's state: every slice starts from the step's values, and the first slice's changes are kept."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.errors import RunError
from runner.introspection.members import methods
from runner.parallel.group import Group
from runner.protocols import Stateful
from runner.tensors.copies import host_paths, placed, snapshot


class Memory:
    """The model's buffers, and the state of a task that has a `state_dict`."""

    def __init__(self, layers: list[nn.Module], task: object, group: Group) -> None:
        self.group, self.task = group, methods(Stateful, task)
        self.slots = [
            (layer, name) for layer in layers for name, _ in layer.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self.buffers: list[Tensor] = [getattr(layer, name) for layer, name in self.slots]
        self.kept = self.start = self._copy()
        self.state = self.kept_state = self._task_state()

    def keep(self) -> None:
        self.kept, self.kept_state = self._copy(), self._task_state()

    def rewind(self) -> None:
        self._put(self.start, self.state)

    def share(self) -> Callable[[], None]:
        """Begin to send what the leader has kept. What this returns waits for it and puts it in place."""
        raw = [tensor.view(-1).view(torch.uint8) for tensor in self.kept] if self.group.size > 1 else []
        message = torch.cat(raw) if raw else None
        work = None if message is None else dist.broadcast(message, 0, async_op=True)

        def finish() -> None:
            if work and message is not None:
                work.wait()
                torch._foreach_copy_(raw, message.split(list(map(len, raw))))
            self._put(self.kept, self._leaders_state() if self.task and self.group.size > 1 else self.kept_state)

        return finish

    def _copy(self) -> list[Tensor]:
        copies = []
        for (layer, name), before in zip(self.slots, self.buffers, strict=True):
            now = getattr(layer, name)
            if now is None or (now.shape, now.dtype) != (before.shape, before.dtype):
                setattr(layer, name, before)
                if name in layer.state_dict(keep_vars=True):
                    raise RunError(
                        f"trainer.slices: the buffer {name} of {type(layer).__name__} changes its shape or type in a "
                        "pass, so the ranks cannot share it. Give it a fixed one, or persistent=False if it is a cache."
                    )
                now = before
            copies.append(now.detach().clone(memory_format=torch.contiguous_format))
        return copies

    def _task_state(self) -> object:
        return _cloned(self.task["state_dict"]()) if self.task else None

    def _leaders_state(self) -> object:
        state, on_host = self.group.gather((snapshot(self.kept_state, "task"), host_paths(self.kept_state)))[0]
        return placed(state, on_host, self.group.device)

    @torch.no_grad()
    def _put(self, values: list[Tensor], state: object) -> None:
        for (layer, name), buffer in zip(self.slots, self.buffers, strict=True):
            if getattr(layer, name) is not buffer:  # The layer has replaced it.
                setattr(layer, name, buffer)
        if values:
            torch._foreach_copy_(self.buffers, values)
        if self.task:
            self.task["load_state_dict"](_cloned(state))


def _cloned(state: object) -> object:
    return snapshot(state, "task", Tensor.clone)

"""Running the task and the model on one rank, replicated with DDP, or sharded with FSDP."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runner.errors import RunError
from runner.parallel.group import Group
from runner.parallel.lockstep import Lockstep
from runner.tasks.task_module import TaskModule

T = TypeVar("T")


class Local:
    def __init__(self, task_module: TaskModule) -> None:
        self.task_module = task_module
        self.forward: Any = task_module

    unit = property(lambda self: self.task_module)  # its name in earlier releases

    def another(self) -> "Local":
        """For a pass that trains a set of parameters of its own."""
        return self

    def rewire(self) -> None:
        """Follow a change of the frozen set."""

    def before_passes(self) -> None:
        """Called once before the passes whose gradients are averaged together."""

    def accumulating(self) -> AbstractContextManager[Any]:
        """Keep the gradients of a pass on this rank."""
        return nullcontext()

    def check_gradients(self) -> None:
        """Raise if the ranks' gradients were not all averaged."""


class Replicated(Local):
    def __init__(self, task_module: TaskModule, find_unused_parameters: bool) -> None:
        super().__init__(task_module)
        self.find_unused_parameters = find_unused_parameters

    def another(self) -> Local:
        return Replicated(self.task_module, self.find_unused_parameters)

    def rewire(self) -> None:
        # DDP fixes its parameter set when it wraps, so wrap again.
        if isinstance(self.forward, DistributedDataParallel):
            self.forward._remove_autograd_hooks()
        self.forward = DistributedDataParallel(
            self.task_module, find_unused_parameters=self.find_unused_parameters, gradient_as_bucket_view=True
        )
        self.trainable = {name: p for name, p in self.task_module.model.named_parameters() if p.requires_grad}
        if not self.find_unused_parameters:
            # DDP rebuilds its buckets after its first backward pass, which changes the order of summation.
            # Spend that pass here, so that no step depends on where the process began.
            self.forward(None).backward()
            self.task_module.zero_grad()

    def accumulating(self) -> AbstractContextManager[Any]:
        return self.forward.no_sync()

    def check_gradients(self) -> None:
        if self.find_unused_parameters:
            return
        if unused := [name for name, parameter in self.trainable.items() if parameter.grad is None]:
            raise RunError(
                f"{len(unused)} parameters took no part in the loss, such as {', '.join(unused[:3])}.\n"
                "Set trainer.find_unused_parameters=true, or freeze them."
            )


class Sharded(Local):
    """Replaces the model's parameters with their shards, so it must come before the optimizer.

    `layers` names those that are gathered on their own, beside the blocks. Without `reduces_each_pass`, every rank
    adds up the whole gradient over a step's passes, which is the order of summation of runs of earlier releases.
    """

    def __init__(
        self, task_module: TaskModule, group: Group, layers: Sequence[str] = (), reduces_each_pass: bool = True
    ) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        from runner.tensors.deferred.modules import materialise

        super().__init__(task_module)
        mesh = init_device_mesh(group.device.type, (group.size,))
        self.group, self.reduces_each_pass, self.saved = group, reduces_each_pass, set(task_module.state_dict())
        self.lone: list[Any] = [layer for name, layer in task_module.model.named_modules() if name in layers]
        self.gathered: list[Any] = [*blocks(task_module.model), *self.lone]
        for module in (*self.gathered, task_module):
            materialise(module, module.parameters(), sharding=True)
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        Lockstep(task_module, self.gathered, group.device)
        if self.lone:
            task_module.register_forward_pre_hook(self._gather_lone_layers)
            task_module.register_forward_hook(self._drop_lone_layers)

    def before_passes(self) -> None:
        """A checkpoint holds the leader's buffers only, so every rank starts a step with those, as under DDP."""
        self.group.broadcast(buffer for name, buffer in self.task_module.named_buffers() if name in self.saved)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self.forward.set_requires_gradient_sync(self.reduces_each_pass)
        yield
        self.forward.set_requires_gradient_sync(True)

    def trial(self, work: Callable[[], T]) -> T:
        """Call `work`, which uses the model, as a forward pass. If it fails, the model can still be trained."""
        outcome = Future[T]()

        def update(*_: object) -> None:
            try:
                outcome.set_result(work())
            except Exception as error:  # FSDP must see the pass end.
                outcome.set_exception(error)

        self.task_module(None, SimpleNamespace(update=update))
        for module in self.gathered:
            module.reshard()
        return outcome.result()

    def _gather_lone_layers(self, *_: object) -> None:
        """Only training was tried with them. In eval mode they stay whole, so the model may read them anywhere."""
        for layer in self.lone:
            layer.set_reshard_after_forward(self.task_module.model.training)
            if not self.task_module.model.training:
                layer.unshard()

    def _drop_lone_layers(self, *_: object) -> None:
        for layer in self.lone:
            layer.set_reshard_after_forward(True)
            layer.reshard()


def blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The layers that are gathered one at a time: entries of a list or a sequence that share no weight."""
    return _blocks(model, Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False)))


def _blocks(module: nn.Module, uses: Counter[int]) -> Iterator[nn.Module]:
    containers = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    for child in module.children():
        if isinstance(module, containers) and not isinstance(child, containers):
            parameters = list(child.parameters())
            if parameters and all(uses[id(p)] == 1 for p in parameters):
                yield child
        else:
            yield from _blocks(child, uses)

"""Running the unit on one rank, replicated with DDP, or sharded with FSDP."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runner.distributed import Group
from runner.engine.shards.lockstep import Lockstep
from runner.engine.unit import Unit
from runner.errors import RunError


class Local:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.forward: Any = unit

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
    def __init__(self, unit: Unit, find_unused_parameters: bool) -> None:
        super().__init__(unit)
        self.find_unused_parameters = find_unused_parameters

    def another(self) -> Local:
        return Replicated(self.unit, self.find_unused_parameters)

    def rewire(self) -> None:
        # DDP fixes its parameter set when it wraps, so wrap again.
        if isinstance(self.forward, DistributedDataParallel):
            self.forward._remove_autograd_hooks()
        self.forward = DistributedDataParallel(
            self.unit, find_unused_parameters=self.find_unused_parameters, gradient_as_bucket_view=True
        )
        self.trainable = {name: p for name, p in self.unit.model.named_parameters() if p.requires_grad}
        if not self.find_unused_parameters and not any(getattr(m, "sparse", 0) for m in self.unit.modules()):
            # DDP rebuilds its buckets after its first backward pass, which changes the order of summation.
            # Spend that pass here, so that no step depends on where the process began.
            self.forward(None).backward()
            self.unit.zero_grad()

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

    `layers` names those that are gathered on their own, beside the blocks.
    """

    def __init__(self, unit: Unit, group: Group, layers: Sequence[str] = ()) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        from runner.deferred.modules import materialise

        super().__init__(unit)
        mesh = init_device_mesh(group.device.type, (group.size,))
        lone = [layer for name, layer in unit.model.named_modules() if name in layers]
        gathered = [*blocks(unit.model), *lone]
        for module in (*gathered, unit):
            materialise(module, module.parameters(), sharding=True)
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        Lockstep(unit, gathered, group.device)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self.forward.set_requires_gradient_sync(False)
        yield
        self.forward.set_requires_gradient_sync(True)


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

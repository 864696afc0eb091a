"""A rank's slices of a step, run one after another."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from runner.parallel.gathering import slice_pass
from runner.parallel.group import Group
from runner.parallel.slices.gradients import FlatGradients
from runner.parallel.slices.memory import Memory
from runner.parallel.slices.tree import Flats, local_sum, nodes_by_rank, sum_over_ranks
from runner.protocols import Batch
from runner.stats.training import Measured
from runner.system.seeding import Stream, derive, reseed


class Slices:
    def __init__(self, count: int, model: nn.Module, group: Group, seed: int) -> None:
        self.count, self.group, self.seed = count, group, seed
        self.nodes = nodes_by_rank(count, group.size)[group.rank]
        self.layers = [layer for layer in model.modules() if list(layer.buffers(recurse=False))]
        self.step = self.passes = 0
        self._flat: dict[int, FlatGradients] = {}  # by the list of parameters that a pass trains

    def rewire(self) -> None:
        self._flat.clear()

    def begin(self, step: int) -> None:
        self.step, self.passes = step, 0
        self._reseed(self.count)

    def backward(
        self, batch: Batch, run_pass: Callable[[Any, int], Measured], parameters: Sequence[Tensor], task: object
    ) -> list[Measured]:
        """Leave the sum of the slices' gradients in the parameters. `run_pass` weights its loss by its share."""
        group, first = self.group, self.nodes[0].start
        if (flat := self._flat.get(id(parameters))) is None:
            trainable = [parameter for parameter in parameters if parameter.requires_grad]
            flat = self._flat[id(parameters)] = FlatGradients(trainable, group.device, group.size)
            for parameter in parameters:
                parameter.grad = None
        flat.begin()
        memory = Memory(self.layers, task, group)
        passes: list[Measured] = [({}, 0)]  # A short batch may leave a rank no slice.

        def add_slice(number: int, flats: Flats) -> None:
            if number - first >= len(batch.parts):
                return
            if number > first:
                memory.rewind()
            self._reseed(number)
            with slice_pass():
                passes.append(run_pass(*batch.parts[number - first]))
            flat.take(flats, passes[-1][1])
            if number == 0:
                memory.keep()

        sums = [local_sum(node, flat.new, add_slice, flat.free) for node in self.nodes]
        finish = memory.share()
        for of_one_dtype in zip(*sums, strict=True):
            sum_over_ranks(list(of_one_dtype), self.count, group)
        flat.give(sums[0], batch.samples)
        finish()
        self.passes += 1
        self._reseed(self.count)  # For an optimizer or a callback that draws.
        return passes

    def _reseed(self, number: int) -> None:
        reseed(derive(self.seed, Stream.SLICE, self.step, self.passes, number), self.group.device)

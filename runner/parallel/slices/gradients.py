"""A pass's gradients as one flat tensor for each dtype, which is what the tree sums."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.errors import RunError
from runner.parallel.slices.tree import NOTHING

_ALIGNMENT = 16  # numbers


class FlatGradients:
    """The first flat tensor is of float32. It begins with the pass's weight, and a 1 for each gradient that it has."""

    def __init__(self, parameters: Sequence[Tensor], device: torch.device, ranks: int) -> None:
        self.parameters, self.device = parameters, device
        ends = {torch.float32: 1 + len(parameters)}
        self.places = []
        for parameter in parameters:
            start = -(-ends.setdefault(parameter.dtype, 0) // _ALIGNMENT) * _ALIGNMENT
            ends[parameter.dtype] = start + parameter.numel()
            strides = torch.empty_like(parameter, device="meta").stride()  # A fused optimizer needs the parameter's.
            self.places.append((list(ends).index(parameter.dtype), (parameter.shape, strides, start)))
        self.sizes = {dtype: -(-end // ranks) * ranks for dtype, end in ends.items()}
        self._spare: list[list[Tensor]] = []
        self._views: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
        self.all_present = False  # in some pass of this rank

    def begin(self) -> None:
        """The tensors of the step before are free again."""
        self._spare, self.all_present = [flats for flats, _ in self._views.values()], False
        for parameter in self.parameters:
            parameter.grad = None

    def new(self) -> list[Tensor]:
        if self._spare:
            flats = self._spare.pop()
        else:
            flats = [torch.empty(size, dtype=dtype, device=self.device) for dtype, size in self.sizes.items()]
            self._views[id(flats)] = flats, [flats[which].as_strided(*place) for which, place in self.places]
        for flat in flats:
            flat.fill_(NOTHING)
        return flats

    def free(self, flats: list[Tensor]) -> None:
        self._spare.append(flats)

    def take(self, flats: list[Tensor], weight: Tensor | float) -> None:
        """Add the parameters' gradients to `flats`, and leave the parameters without."""
        gradients, views = [parameter.grad for parameter in self.parameters], self._views[id(flats)][1]
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]
        found = [gradient for gradient in gradients if gradient is not None]
        if any(gradient.is_sparse for gradient in found):
            raise RunError("trainer.slices cannot sum sparse gradients. Make the layer with sparse=False.")
        if found:
            torch._foreach_add_([views[index] for index in present], found)
        flats[0][0] += weight
        if len(present) == len(gradients):
            self.all_present = True
            flats[0][1 : 1 + len(present)] += 1
        else:
            flats[0][1:][present] += 1
        for parameter in self.parameters:
            parameter.grad = None

    def give(self, flats: list[Tensor], samples: int) -> None:
        """Make the sum in `flats` the parameters' gradients, as a mean. One that no slice has stays None."""
        flags = None if self.all_present else flats[0][1 : 1 + len(self.parameters)].tolist()
        factor = samples / flats[0][0].clamp(min=1e-12)
        if not factor.is_cpu or flats[0][0] != samples:
            factor = torch.where(flats[0][0] == samples, 1.0, factor)
            for flat in flats:
                flat.mul_(factor)
        for index, (parameter, view) in enumerate(zip(self.parameters, self._views[id(flats)][1], strict=True)):
            parameter.grad = view if flags is None or flags[index] else None

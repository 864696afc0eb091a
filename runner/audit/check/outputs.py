"""`batch_mixing`, `future_leak` and `eval_randomness`: what the model's outputs depend on in eval mode."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from runner.audit.check.calls import Call, Layers, View, first_place, gap, tensors_in
from runner.audit.check.operations import Operation, calling_line
from runner.audit.check.verdict import Verdict

_UNSTEADY = "The model gives other outputs each time, even with the same seed, which hides what they depend on."
_NORMAL = ("randn", "randn_like", "normal")


def batch_mixing(calls: Sequence[Call], samples: int) -> Verdict:
    """Each sample in turn stays in its place, and copies of it take the place of the others."""
    compared = False
    for call in calls if samples > 1 else ():
        if not any(_axis_of(tensor, samples) is not None for tensor in tensors_in(call.inputs)):
            continue
        outputs = call()
        if any(map(gap, outputs, call())):
            return Verdict(None, _UNSTEADY)
        for index in sorted({0, samples // 2, samples - 1}):
            view = partial(_sample, samples, index)
            alone = call.changed(partial(_repeated, samples, index))
            compared |= any(view(output) is not None for output in outputs)
            if share := _largest_gap(outputs, alone(), view):
                return Verdict(
                    False,
                    f"In eval mode, the output for sample {index} of a batch changes by {share:.2g} of its size when "
                    f"the other samples change. That begins {_place(call, alone, view)}. Look there for a view or "
                    "reshape in place of a transpose, a mean or softmax over axis 0, or a wrong batch_first.",
                )
    if not compared:
        return Verdict(None, "The model's inputs and outputs are not tensors with one row for each of several samples.")
    return Verdict(True, "In eval mode, a sample's output does not depend on the rest of its batch.")


def is_ambiguous(calls: Sequence[Call], samples: int) -> bool:
    """Whether another axis happens to be as long as the batch."""
    return any(each.shape.count(samples) > 1 for call in calls for each in (*tensors_in(call.inputs), *call()))


def _axis_of(tensor: Tensor, length: int) -> int | None:
    return tensor.shape.index(length) if tensor.shape.count(length) == 1 else None


def _sample(samples: int, index: int, tensor: Tensor) -> Tensor | None:
    return None if (axis := _axis_of(tensor, samples)) is None else tensor.select(axis, index)


def _repeated(samples: int, index: int, tensor: Tensor) -> Tensor:
    if (axis := _axis_of(tensor, samples)) is None:
        return tensor
    return torch.empty_like(tensor).copy_(tensor.narrow(axis, index, 1))


def _largest_gap(outputs: Sequence[Tensor], others: Sequence[Tensor], view: View) -> float:
    return max(map(gap, map(view, outputs), map(view, others)), default=0.0)


def _place(call: Call, other: Call, view: View, seed: int = 0) -> str:
    return first_place(call.traced(view), other.traced(view, seed)) or "in the model"


def future_leak(calls: Sequence[Call], targets: Sequence[Tensor], is_language_model: bool) -> Verdict:
    """`targets` are those of the cross-entropies that followed these calls."""
    inputs = [(call, each) for call in calls for each in tensors_in(call.inputs) if _may_be_tokens(each)]
    for call, tokens in inputs:
        for axis in (1, 0):
            if any(_are_next(each, tokens, axis) for each in targets):
                return _looks_ahead(call, tokens, axis)
    if not inputs:
        return Verdict(None, "The task does not predict the next token.")
    call, tokens = inputs[0]
    are_inputs = any(each.numel() == tokens.numel() and _agree(each, tokens.flatten()) for each in targets)
    if not is_language_model:
        doubt = " Its targets are its input tokens. Unless it is an autoencoder, shift them by one." * are_inputs
        return Verdict(None, f"The task does not predict the next token.{doubt}")
    if are_inputs:
        return Verdict(
            False,
            "The targets of data.train are its inputs, so the model sees each token that it is to predict. "
            "Give items of (tokens[:-1], tokens[1:]).",
        )
    return _looks_ahead(call, tokens, 1)


def _may_be_tokens(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.dtype in (torch.long, torch.int) and bool(tensor.min() < tensor.max())


def _are_next(targets: Tensor, tokens: Tensor, axis: int) -> bool:
    length, rows = tokens.shape[axis], tokens.shape[1 - axis]
    if length < 2 or targets.numel() not in (rows * length, rows * (length - 1)):
        return False
    by_row = targets.view(rows, -1) if axis else targets.view(-1, rows).T
    following = tokens.movedim(axis, 1)[:, 1:]
    return _agree(by_row[:, : length - 1], following)


def _agree(targets: Tensor, tokens: Tensor) -> bool:
    counted = targets >= 0
    return bool((targets == tokens)[counted].float().mean() > 0.95) and len(targets[counted].unique()) > 1


def _looks_ahead(call: Call, tokens: Tensor, axis: int) -> Verdict:
    length, (one, other) = tokens.shape[axis], tokens.unique()[-2:]
    outputs = call()
    # Later outputs may be hidden states or a router's statistics, which are not what is scored.
    logits = [i for i, each in enumerate(outputs) if _before(tokens.shape, axis, 1, each) is not None][:1]
    if not logits or length < 2:
        return Verdict(None, "The model's output is not a tensor with an entry for each position.")
    if any(map(gap, outputs, call())):
        return Verdict(None, _UNSTEADY)
    for cut in sorted({1, length // 2, length // 2 + 1, length - 1} - {length}):
        changed = tokens.clone()
        later = changed.narrow(axis, cut, length - cut)
        later.copy_(torch.where(later == one, other, one))
        view, again = partial(_before, tokens.shape, axis, cut), call.changed(partial(_swapped, tokens, changed))
        if share := gap(view(outputs[logits[0]]), view(again()[logits[0]])):
            return Verdict(
                False,
                f"The predictions before position {cut} change by {share:.2g} of their size when the tokens from "
                f"there on change. That begins {_place(call, again, view)}. Give attention a causal mask, pad "
                "convolutions only on the left, and take no statistics over positions. If there is a mask, look for "
                "a view or a reshape where a transpose is needed.",
            )
    return Verdict(True, "No prediction depends on later tokens.")


def _swapped(old: Tensor, new: Tensor, tensor: Tensor) -> Tensor:
    return new if tensor is old else tensor


def _before(shape: torch.Size, axis: int, cut: int, tensor: Tensor) -> Tensor | None:
    """The positions before `cut`, for tokens of `shape` that follow each other along `axis`."""
    if not tensor.is_floating_point():
        return None
    if tensor.ndim == 2 and len(tensor) == shape.numel():
        tensor = tensor.unflatten(0, tuple(shape))
    found = axis if tensor.shape[:2] == shape else _axis_of(tensor, shape[axis])
    return None if found is None else tensor.narrow(found, 0, cut)


class Draws:
    """Watches a pass in eval mode for dropout, and for the sampling of a variational model."""

    def __init__(self, layers: Layers) -> None:
        self.layers = layers
        self.dropout: str | None = None  # where
        self.is_variational = False
        self._noise: list[Tensor] = []

    def watch(self, operation: Operation) -> None:
        name, argument = operation.name, operation.argument
        if name in _NORMAL:
            self._noise.append(operation.result)
        elif name == "mul" and all(isinstance(each, Tensor) and each.ndim for each in operation.arguments):
            self.is_variational |= any(each is noise for each in operation.arguments for noise in self._noise)
        elif ("dropout" in name and argument(1, "p") and argument(2, "training", argument(2, "train"))) or (
            name == "scaled_dot_product_attention" and argument(4, "dropout_p")
        ):
            layer = f"in {self.layers.title(self.layers.open[-1])}, " if self.layers.open else ""
            self.dropout = self.dropout or f"{layer}at {calling_line()}"


def eval_randomness(calls: Sequence[Call], draws: Draws, is_predictor: bool) -> Verdict:
    """`is_predictor`: the task is known to score predictions, and not samples that the model draws."""
    if draws.dropout:
        return Verdict(
            False,
            f"Dropout is active in eval mode {draws.dropout}. Make an nn.Dropout in __init__, or pass "
            "training=self.training. For attention, pass a dropout_p of 0 unless self.training.",
        )
    if not calls:
        return Verdict(None, "The task calls no layer of the model.")
    for call in calls:
        if share := _largest_gap(call(), call(1), _whole):
            place = _place(call, call, _whole, seed=1)
            if draws.is_variational or not is_predictor:
                return Verdict(True, f"Dropout is off. The model draws random numbers {place}, as a VAE or GAN does.")
            return Verdict(
                False,
                f"In eval mode, two outputs for the same batch differ by {share:.2g} of their size. That begins "
                f"{place}. Draw random numbers there only if self.training.",
            )
    return Verdict(True, "In eval mode, the same batch gives the same output.")


def _whole(tensor: Tensor) -> Tensor:
    return tensor

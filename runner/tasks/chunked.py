"""`task.chunked`: a language model's head and loss on a few scored positions at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.nn import functional as F

from runner.tasks.conventions import IGNORED

Layer = Callable[[Tensor], Tensor]
_CHUNK = 2**24  # logits
# What transformers' models do to their head's output, by the setting that says so. A trial confirms it.
_AFTER_HEAD: dict[str, Callable[[Tensor, float], Tensor]] = {
    "logit_scale": lambda logits, scale: logits * scale,
    "logits_scaling": lambda logits, scale: logits / scale,
    "final_logit_softcapping": lambda logits, cap: torch.tanh(logits / cap) * cap,
}


def find_head(model: nn.Module) -> nn.Module | None:
    if callable(getter := getattr(model, "get_output_embeddings", None)):
        found = getter()
    else:
        found = getattr(model, "lm_head", getattr(model, "head", None))
    return found if isinstance(found, nn.Module) else None


@contextmanager
def forward_replaced(layer: nn.Module, forward: Layer) -> Iterator[None]:
    """The layer's hooks still run, so FSDP gathers its weights as usual."""
    own = vars(layer).get("forward")
    vars(layer)["forward"] = forward
    try:
        yield
    finally:
        del vars(layer)["forward"]
        if own is not None:
            vars(layer)["forward"] = own


class ChunkedHead:
    """Takes the place of the head's `forward` for one call of the model, and computes the loss there."""

    def __init__(self, model: nn.Module, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        config = getattr(model, "config", None)
        config = getattr(config, "text_config", config)
        values = {name: getattr(config, name, None) for name in _AFTER_HEAD}
        self.settings = {name: value for name, value in values.items() if isinstance(value, int | float)}
        self._given: tuple[nn.Module, Layer, Tensor] | None = None
        self._found: list[tuple[Tensor, Tensor]] = []

    def after_head(self, logits: Tensor) -> Tensor:
        for name, value in self.settings.items():
            logits = _AFTER_HEAD[name](logits, value)
        return logits

    def losses(self, model: nn.Module, call_model: Callable[[], object], following: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the losses, to differentiate, and each position's own."""
        head = find_head(model)
        assert head is not None
        self._given = head, head.forward, following
        try:
            with forward_replaced(head, self):
                call_model()
            (found,) = self._found
            return found
        finally:
            self._given, self._found = None, []

    @torch.compiler.disable  # The number of scored positions is new in each pass.
    def __call__(self, hidden: Tensor) -> Tensor:
        """The model gets the largest logit in place of them all, which is what `log.layers` asks of a layer."""
        assert self._given
        head, forward, following = self._given
        weights = [weight for weight in head.parameters() if weight.requires_grad]
        # With fewer rows, reading the head's weights would take longer than multiplying by them.
        rows = max(_CHUNK // self.vocab_size, hidden.shape[-1] // 4, 1)
        options = (lambda part: self.after_head(forward(part))), rows, torch.is_grad_enabled()
        largest, losses = _Loss.apply(*options, following.flatten().long(), hidden.flatten(0, 1), *weights)
        self._found.append((losses.sum() + (largest - largest.detach().clone()), losses.view(following.shape)))
        return largest


class _Loss(torch.autograd.Function):
    """Takes each chunk's gradients at once, so no logits are kept or computed again.

    The first result has the value of the largest logit, and the gradient of the sum of the losses.
    """

    @staticmethod
    def forward(
        ctx: FunctionCtx, head: Layer, rows: int, trains: bool, targets: Tensor, hidden: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses, largest = hidden.new_zeros(len(hidden), dtype=torch.float32), hidden.new_zeros((), dtype=torch.float32)
        sums = [torch.zeros_like(each, dtype=torch.float32) for each in (hidden, *weights) if trains]
        for places in (targets != IGNORED).nonzero().flatten().split(rows):
            if not len(places):
                break
            with torch.set_grad_enabled(trains):
                part = hidden.detach()[places].requires_grad_(trains)
                logits = head(part)
                own = F.cross_entropy(logits.float(), targets[places], reduction="none")
                total = own.sum()
            losses[places] = own.float()
            largest = torch.maximum(largest, torch.stack(logits.aminmax()).abs().max())
            del logits
            if trains:
                for_part, *for_weights = torch.autograd.grad(total, (part, *weights), materialize_grads=True)
                sums[0][places] = for_part.float()
                for so_far, gradient in zip(sums[1:], for_weights, strict=True):
                    so_far += gradient
        ctx.save_for_backward(*sums)
        ctx.mark_non_differentiable(losses)
        return largest, losses

    @staticmethod
    def backward(ctx: FunctionCtx, *scales: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *(each * scales[0] for each in ctx.saved_tensors)  # type: ignore[attr-defined]

"""Building a model with deferred weights, which take no memory until FSDP shards them."""

import logging
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner.errors import ConfigError, brief
from runner.tensors.deferred.modules import materialise
from runner.tensors.deferred.tensor import deferring, is_deferred

log = logging.getLogger(__name__)
SMALL = 64 * 2**20  # bytes of parameters; a smaller model is held whole


def build_deferred(make: Callable[[], nn.Module]) -> nn.Module:
    """Call `make` with deferred weights, and again without if that fails. So `make` must seed the generators."""
    try:
        with deferring():
            model = make()
        if isinstance(model, nn.Module):
            if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
                raise NotImplementedError("TorchScript holds its own tensors")
            materialise(model, model.parameters() if _size(model.parameters()) < SMALL else ())
        return model
    except Exception as error:
        if isinstance(error, ConfigError) and error.__cause__ is None:
            raise
        reason = brief(error.__cause__ or error)
    model = make()  # A fault of the constructor's own is raised here.
    log.warning(
        "trainer.parallel=fsdp: every rank builds the whole model, because its construction cannot be repeated a "
        f"block at a time ({reason})."
    )
    return model


def skip_first_weights(model: nn.Module) -> None:
    """Replace the initialisation with a constant, for a model whose weights are about to be restored anyway."""
    with torch.no_grad():
        for parameter in filter(is_deferred, model.parameters()):
            if parameter.is_floating_point():
                parameter.fill_(1 / parameter.shape[1:].numel())


def report(model: nn.Module, is_given: bool) -> None:
    if (total := _size(model.parameters())) < SMALL:
        return
    held = {name: p for name, p in model.named_parameters() if not is_deferred(p)}
    if (size := _size(held.values())) <= total / 10:
        log.info(f"trainer.parallel=fsdp: the model's {total / 2**20:,.0f} MiB are made and sharded a block at a time.")
    elif is_given:
        log.warning(
            "trainer.parallel=fsdp: every rank holds all of a model that is given as model=. To save memory, name it "
            "in model._target_ instead."
        )
    else:
        log.warning(
            f"trainer.parallel=fsdp: until it is sharded, every rank holds {size / 2**20:,.0f} of the model's "
            f"{total / 2**20:,.0f} MiB, such as {max(held, key=lambda name: _size([held[name]]))}. Weights from NumPy, "
            "from lazy layers or from a file that the model reads for itself cannot be made again a piece at a time."
        )


def _size(parameters: Iterable[Tensor]) -> int:
    return sum(p.numel() * p.element_size() for p in parameters if not is_lazy(p))

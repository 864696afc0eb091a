"""What the built-in tasks ask of data and models alike."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import ConfigError

IGNORED = -100  # the label that torch's losses leave out
_TARGETS = ("labels", "label", "targets", "target", "y", "masks", "mask")
BOOKKEEPING = ("id", "idx", "index")


def require_task(facts: Mapping[str, Any], name: str) -> None:
    """Refuse data that says it is for another task."""
    if (meant := facts.get("task")) not in (None, name):
        raise ConfigError(f"task: this data is for task={meant}, not {name}. Choose that, with a model for it.")


def refuse_encoder_decoder(name: str, config: object) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise ConfigError(
            f"model: {name} is a sequence-to-sequence model, and this data joins prompt and answer into one text for "
            "a causal model. Choose a causal one, or train this with task=model_loss, as examples/seq2seq does."
        )


def pair(batch: Any) -> tuple[Any, Any]:
    """The inputs and the targets of a batch, or of an item."""
    if isinstance(batch, tuple | list):
        if len(batch) == 2:
            return batch[0], batch[1]
    elif isinstance(batch, Mapping) and (name := target_name(batch)):
        return _inputs_in(batch), batch[name]
    raise ConfigError(
        f'task: it needs items of (input, target), or dicts with a "label" or "target", and got {described(batch)}.'
    )


def target_name(batch: Mapping[str, Any]) -> str | None:
    return next((name for name in _TARGETS if name in batch), None)


def input_fields(item: Any) -> Any:
    """An item of any form, without its target and its id."""
    if isinstance(item, Mapping):
        fields = {name: item[name] for name in sorted(item, key=str) if name not in (target_name(item), *BOOKKEEPING)}
        # Text beside numbers is a name or a path.
        return {name: value for name, value in fields.items() if not isinstance(value, str)} or fields or item
    is_tokens = isinstance(item, list) and all(isinstance(entry, int) for entry in item)
    return item[:-1] if isinstance(item, tuple | list) and len(item) > 1 and not is_tokens else item


def unlabelled(inputs: Any, model: nn.Module) -> Any:
    """What `predict` was given, without the targets that a dict may hold.

    A dict without targets is passed by name if `forward` has those names, as in transformers. Else it is one input.
    """
    if not isinstance(inputs, Mapping):
        return inputs
    by_name = target_name(inputs) or inputs.keys() <= inspect.signature(model.forward).parameters.keys()
    return _inputs_in(inputs) if by_name else inputs


def _inputs_in(batch: Mapping[str, Any]) -> Any:
    others = (target_name(batch), *BOOKKEEPING)
    inputs = {name: value for name, value in batch.items() if name not in others and hasattr(value, "shape")}
    if not inputs:
        raise ConfigError(f"task: it needs a tensor for the model beside the target, and got {described(batch)}.")
    return next(iter(inputs.values())) if len(inputs) == 1 else _Keywords(inputs)


class _Keywords(dict[str, Tensor]):
    """Inputs that the model takes as keyword arguments. A plain dict is passed as one argument."""


def forward(model: nn.Module, inputs: Any) -> Tensor:
    if not isinstance(inputs, _Keywords):
        return logits_of(model(inputs))
    try:
        return logits_of(model(**inputs))
    except TypeError:
        try:
            inspect.signature(model.forward).bind(**inputs)
        except TypeError as error:
            raise ConfigError(
                f"model: it gets the batch's {', '.join(inputs)} by name, which its forward does not take ({error})."
            ) from None
        raise


def logits_of(output: Any) -> Tensor:
    """A model's output; or its `logits`, as in Hugging Face, its "out", as in torchvision, or its first entry."""
    if isinstance(output, Tensor):
        return output
    found = getattr(output, "logits", None)
    if found is None and isinstance(output, Mapping):
        found = next(iter(output.values())) if len(output) == 1 else output.get("logits", output.get("out"))
    elif found is None and isinstance(output, tuple | list) and output:
        found = output[0]
    if not isinstance(found, Tensor):
        raise ConfigError(
            f'model: it must return a tensor, a dict with "logits", or a tuple that starts with them, '
            f"and gave {described(output)}."
        )
    return found


def precise(values: Tensor) -> Tensor:
    """In double precision, so that means do not depend on how the samples fell into batches."""
    return values.to(torch.float32 if values.is_mps else torch.float64)


def described(value: object) -> str:
    if isinstance(value, Mapping):
        return f"a dict of {list(value)}"
    return f"{len(value)} entries" if isinstance(value, tuple | list) else f"a {type(value).__name__}"

"""From the calls that a task makes to those that an export takes: no labels, and lengths that can vary."""

import inspect
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map_only

log = logging.getLogger(__name__)
Call = tuple[tuple[Any, ...], dict[str, Any]]
Axis = tuple[int, int]  # a tensor's place among those of a call, and one of its dimensions
_LABELS = re.compile(r"(.*_)?(labels?|targets?)|y|(start|end)_positions")


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def named_tensors(value: Any) -> dict[str, Tensor]:
    leaves = tree_flatten_with_path(value)[0]
    return {".".join(str(key).strip("[]'.") for key in path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def named_inputs(model: nn.Module, call: Call) -> dict[str, Tensor]:
    return named_tensors(dict(zip(_positions(model, call), call[0], strict=True)) | call[1])


def plain(output: Any) -> Any:
    """An output that opens without the model's library: a dataclass, as Hugging Face's are, as a dict of tensors."""
    if not is_dataclass(output):
        return output
    filled = {name: value for name, value in vars(output).items() if tensors_in(value)}
    return {name: value for name, value in filled.items() if not name.startswith("past_key_values")}


def without_labels(model: nn.Module, calls: list[Call]) -> list[Call]:
    """Drop the arguments named like labels, unless the predictions need them, as a conditional generator's do."""
    if not calls or not (labels := [name for name in named_inputs(model, calls[0]) if _is_label(name)]):
        return calls
    bare = [_unlabelled(model, call) for call in calls]
    before, after = _outputs(model, calls[0]), _outputs(model, bare[0])

    def has_changed(output: Tensor) -> bool:
        alike = [other for other in before if other.shape == output.shape and other.dtype == output.dtype]
        return bool(alike) and not any(torch.allclose(output, other, atol=1e-6) for other in alike)

    if after and not any(map(has_changed, after)):
        return bare
    log.warning(
        f"{', '.join(labels)} stays among the inputs: without it the model fails, or predicts something else. "
        "If it only serves the loss, give it a default of None in forward()."
    )
    return calls


def other_lengths(model: nn.Module, call: Call) -> dict[tuple[Axis, ...], Call]:
    """Each set of dimensions that the model also takes shorter, with such a call. Images keep their size."""
    tensors = tensors_in(call)
    listed = {id(t) for entry in (*call[0], *call[1].values()) if isinstance(entry, list) for t in tensors_in(entry)}
    by_size: dict[int, list[Axis]] = {}
    for place, tensor in enumerate(tensors):
        for dimension in range(1, tensor.ndim) if tensor.ndim <= 3 and id(tensor) not in listed else ():
            if tensor.shape[dimension] > 2:
                by_size.setdefault(tensor.shape[dimension], []).append((place, dimension))
    found = {}
    for size, axes in by_size.items():
        # Tokens and their mask shorten together. But a width may equal the length by chance.
        for chosen in dict.fromkeys([tuple(axes), *(tuple(a for a in axes if a[1] == d) for d in (1, 2))]):
            shorter = _cut(call, chosen, max(2, size // 2))
            outputs = _outputs(model, shorter) if chosen else []
            if outputs and all(output.isfinite().all() for output in outputs):
                found[chosen] = shorter
                break
    return found


def _cut(call: Call, axes: tuple[Axis, ...], length: int) -> Call:
    tensors = tensors_in(call)
    for place, dimension in axes:
        tensors[place] = tensors[place].narrow(dimension, 0, length).contiguous()
    remaining = iter(tensors)
    return tree_map_only(Tensor, lambda _: next(remaining), call)


def _outputs(model: Callable[..., Any], call: Call) -> list[Tensor]:
    """Empty if the model does not take this call."""
    arguments, keywords = tree_map_only(Tensor, torch.clone, call)  # It may change them in place.
    try:
        with torch.no_grad():
            return tensors_in(plain(model(*arguments, **keywords)))
    except Exception:
        return []


def _positions(model: nn.Module, call: Call) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[place] if place < len(names) else f"args_{place}" for place in range(len(call[0]))]


def _is_label(name: str) -> bool:
    return any(map(_LABELS.fullmatch, name.split(".")[:2]))


def _unlabelled(model: nn.Module, call: Call) -> Call:
    def cleared(value: Any) -> Any:
        return {k: v for k, v in value.items() if not _is_label(str(k))} if isinstance(value, Mapping) else value

    named = list(zip(_positions(model, call), call[0], strict=True))
    first = next((place for place, (name, _) in enumerate(named) if _is_label(name)), len(named))
    given = dict(named[first:]) | call[1]
    keywords = {name: cleared(value) for name, value in given.items() if not _is_label(name)}
    # Hugging Face's encoder-decoder models make their decoder's input from the labels.
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    if shift and "labels" in given and keywords.get("decoder_input_ids") is None:
        keywords["decoder_input_ids"] = shift(labels=given["labels"])
    return tuple(cleared(value) for _, value in named[:first]), keywords

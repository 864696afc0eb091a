"""Comparing the states in two checkpoints."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.ranks import RANKS
from runner.checkpoint.saving import ATTRIBUTES

# These are about time, or about where the run has stopped. No later step depends on them.
_BOOKKEEPING = ("run", "stats", "monitor", "follow_up")
OF_UPDATES = ("model", "optimizer", "scaler", "ema", "updates")


@dataclass(frozen=True)
class TensorDifference:
    values: int  # that differ
    size: int
    largest: float  # absolute
    relative: float  # the norm of the difference, over that of the first tensor

    def __str__(self) -> str:
        count = f"{self.values:,} of {self.size:,} values"
        return f"{count} differ, by up to {self.largest:.3g} ({self.relative:.2g} of its norm)"


def tensor_difference(one: Tensor, other: Tensor) -> TensorDifference | None:
    """None if they have the same bits. Their shapes and types must be the same."""
    rows = [each.detach().cpu().to_dense().resolve_conj().reshape(-1).contiguous() for each in (one, other)]
    bits = [each.view(torch.uint8).view(len(each), each.itemsize) for each in rows] if one.numel() else []
    if not bits or not (values := int((bits[0] != bits[1]).any(1).sum())):
        return None
    first, second = (each.to(torch.complex128 if each.is_complex() else torch.float64) for each in rows)
    gap, norm = (first - second).abs(), float(torch.linalg.vector_norm(first))
    return TensorDifference(values, len(gap), float(gap.max()), float(gap.norm()) / norm if norm else math.inf)


def state_differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The name of each value that the checkpoints both have and that differs, and how. The weights come first.

    Only one of them may hold a value, if they are of other formats or have seen it change at other times.
    """
    # After a failure in a callback, the checkpoint is from the middle of the work that follows the update.
    is_partial = any(content["state"].get("follow_up", {}).get("owed") for content in (one, other))
    first, second = dict(_leaves(one)), dict(_leaves(other))
    for name in filter(second.__contains__, first):
        if (not is_partial or name.startswith(OF_UPDATES)) and (how := how_different(first[name], second[name])):
            yield name, how


def how_different(one: object, other: object) -> str | None:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return None if repr(one) == repr(other) else f"{one!r:.60} against {other!r:.60}"
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return f"{one.dtype}{list(one.shape)} against {other.dtype}{list(other.shape)}"
    return str(found) if (found := tensor_difference(one, other)) else None


def _leaves(content: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    parts = {"model": content["model"]} | {k: v for k, v in content["state"].items() if k not in _BOOKKEEPING}
    for rank, own in enumerate(content.get(RANKS, ())):
        parts |= {f"rank {rank}: {name}": part["other"] for name, part in own.items()}
    for key, part in parts.items():
        is_attributes = key.endswith(ATTRIBUTES)
        for name, leaf in flat({k: v for k, v in part.items() if k != ""} if is_attributes else part, key):
            # A callback's numbers and texts may be times or paths. An attribute's flags are runner's own.
            is_free = "callbacks." in name and isinstance(leaf, float | str)
            if not (is_free or (is_attributes and isinstance(leaf, bool))):
                yield name, leaf


def flat(value: object, name: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping | list | tuple):
        for key, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flat(entry, f"{name}.{key}")
    else:
        yield name, sorted(value, key=repr) if isinstance(value, set) else value

"""Comparing two runs' traces of one step, in the order of the arithmetic."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path
from typing import Literal

import torch

from runner.audit.diff.passes import Value
from runner.audit.diff.probe import WEIGHTS, Fields, Files, Round, Trace
from runner.audit.diff.shelf import load
from runner.audit.diff.sizes import Size, form_of, relative_distance, size_of
from runner.protocols import Row
from runner.store.losses import is_same_loss

Stage = Literal["start", "data", "forward", "backward", "update"]


@dataclass
class Place:
    stage: Stage
    layer: str | None
    tensor: str
    size: Size | None = None
    detail: str = ""
    samples: list[Row] = field(default_factory=list)


def paired(one: Mapping[str, Hashable], other: Mapping[str, Hashable]) -> dict[str, str]:
    """The name in `other` for each name in `one` that has a counterpart, given their contents' digests."""
    if one.keys() == other.keys():
        return {name: name for name in one}
    found, left = {}, dict(other)
    # A layer that is added or renamed shifts the names of others, so the content counts before the name.
    for mark in (lambda n, v: (n, v), lambda n, v: v, lambda n, v: n, lambda n, v: n.rpartition(".")[2]):
        free: dict[Hashable, list[str]] = {}
        for name, value in left.items():
            free.setdefault(mark(name, value), []).append(name)
        for name, value in one.items():
            if name not in found and (names := free.get(mark(name, value))):
                found[name] = names.pop(0)
                del left[found[name]]
    return {name: found[name] for name in one if name in found}


class Comparison:
    def __init__(self, one: Trace, other: Trace, losses: tuple[float | None, float | None]) -> None:
        self.one, self.other, self.losses = one, other, losses
        first, second = one.rounds[0].weights, other.rounds[0].weights
        self.names = {  # A layer with another name and another shape is another layer, as when three are fused.
            name: theirs
            for name, theirs in paired(first, second).items()
            if name == theirs or first[name] == second[theirs] or load(first[name]).shape == load(second[theirs]).shape
        }
        self.precisions = one.precision, other.precision
        self.is_cut_alike = one.cut == other.cut

    def at_start(self) -> Place | None:
        """Where the weights that both models have differ before the step."""
        return self._among("start", self.one.rounds[0].weights, self.other.rounds[0].weights, "{}")

    def in_step(self, is_first: bool) -> Place | None:
        for number, (one, other) in enumerate(zip(self.one.rounds, self.other.rounds, strict=False)):
            if number and (place := self._among("update", one.weights, other.weights, "{} after an update")):
                return place
            is_last = one is self.one.rounds[-1] or other is self.other.rounds[-1]
            in_passes, by_gradient = self._in_passes(one, other), self._in_gradients(one, other)
            by_loss = self._in_loss() if is_last or in_passes else None
            # What changes neither the loss nor a gradient is only another way to compute the same.
            if outcome := by_loss or by_gradient:
                place = in_passes or outcome
                added = self._added_layer(one, other) if is_first else None
                if added and outcome.size and outcome.size.is_rounding:
                    outcome.detail += f" The models are divided into other layers, such as {added.layer}."
                    outcome.detail = outcome.detail.strip()
                    return outcome
                return added or (None if number else self._in_data(in_passes)) or place
        return self._in_update()

    def gradient_distance(self) -> float | None:
        one, other = self.one.rounds[0].gradients or {}, self.other.rounds[0].gradients or {}
        names = [name for name in one if self.names.get(name) in other]
        files = [one[name] for name in names], [other[self.names[name]] for name in names]
        return relative_distance(zip(map(load, files[0]), map(load, files[1]), strict=True))

    def _added_layer(self, one: Round, other: Round) -> Place | None:
        for run, own, shared in (("A", one, self.names.keys()), ("B", other, set(self.names.values()))):
            for name in own.gradients or ():
                if name not in shared:
                    return Place("start", self._layer(name), name, detail=f"Only {run} has it.")
        return None

    def _in_data(self, in_passes: Place | None) -> Place | None:
        one, other = self.one, self.other
        if len(set(counts := [sum(map(sum, trace.cut)) for trace in (one, other)])) > 1:
            return Place("data", None, "the batch", detail=f"It has {counts[0]} samples in A, and {counts[1]} in B.")
        if not (len(one.samples) == len(other.samples) and (self.is_cut_alike or (one.rows and other.rows))):
            return None
        if in_passes and (in_passes.layer or in_passes.stage == "backward"):
            return None  # The model has had the same input, so what differs is in a field that it does not get.
        pairs = list(zip(one.samples, other.samples, strict=True))
        # One longer sample changes the padding of all, and so does another cut.
        for with_padding in (False, True) if self.is_cut_alike else (False,):
            if found := {at: place for at, pair in enumerate(pairs) if (place := _in_sample(*pair, with_padding))}:
                at, place = next(iter(found.items()))
                if one.rows and other.rows:
                    place.samples = [one.rows[each] for each in found]
                    first, second = (trace.rows[at]["index"] for trace in (one, other))
                    place.tensor += f" of sample {first}"
                    if first != second:
                        place.detail = f"The samples come in another order: B has sample {second} in its place."
                return place
        return None

    def _in_passes(self, one: Round, other: Round) -> Place | None:
        ranks = zip(one.passes, other.passes, strict=False) if self.is_cut_alike else ()
        if not (found := [stretch for rank in ranks for stretch in _first_parting(*rank)]):
            return None
        _, first, second = min(found, key=lambda stretch: stretch[0])
        value, counterpart = first[0], second[0]
        if (value.layer, value.name) != (counterpart.layer, counterpart.name):
            # One may have a layer that the other lacks. Then they come to the same names again further on.
            for run, own, others in (("B", second, first), ("A", first, second)):
                is_added = own[0].layer and all(each.layer != own[0].layer for each in others)
                if is_added and any(each.name == others[0].name for each in own):
                    return Place(own[0].stage, own[0].layer, own[0].name, detail=f"Only {run} computes it.")
        place = self._place(value.stage, value.layer, value.name, value.file, counterpart.file)
        if value.name != counterpart.name:
            place.detail = f"In B it is {counterpart.name}. {place.detail}".strip()
        kinds = self.one.layers.get(value.layer or ""), self.other.layers.get(counterpart.layer or "")
        if all(kinds) and kinds[0] != kinds[1]:
            place.detail = f"The layer is {kinds[0]} in A, and {kinds[1]} in B. {place.detail}".strip()
        return place

    def _in_loss(self) -> Place | None:
        one, other = self.losses
        if one is None or other is None or is_same_loss(one, other):
            return None
        first, second = (torch.tensor(loss, dtype=torch.float64) for loss in (one, other))
        size = size_of(first.float(), second.float(), self.precisions) or size_of(first, second, self.precisions)
        if size and size.relative < torch.finfo(torch.float32).eps:  # A mean over passes has more digits than they do.
            size.is_rounding = True
        return Place("forward", None, "the loss", size)

    def _in_gradients(self, one: Round, other: Round) -> Place | None:
        if one.gradients is None or other.gradients is None:
            return None
        last_first = dict(reversed(one.gradients.items()))
        place = self._among("backward", last_first, other.gradients, "the gradient of {}")
        return place or self._in_one_only("backward", one.gradients, other.gradients, "the gradient of {}")

    def _in_update(self) -> Place | None:
        one, other = self.one.after, self.other.after
        for kind in filter(other.__contains__, one):
            state = kind.replace("optimizer.", "optimizer's ")
            title = "{} after the update" if kind == WEIGHTS else f"the {state} of {{}}"
            before = self.one.rounds[0].weights if kind == WEIGHTS else None
            if place := self._among("update", one[kind], other[kind], title, before):
                return place
        changed = (
            {name: file for name, file in trace.after[WEIGHTS].items() if file != trace.rounds[0].weights.get(name)}
            for trace in (self.one, self.other)
        )
        return self._in_one_only("update", next(changed), next(changed), "a change of {}")

    def _among(self, stage: Stage, one: Files, other: Files, title: str, before: Files | None = None) -> Place | None:
        shared = [name for name in one if self.names.get(name) in other]
        if not (names := [name for name in shared if one[name] != other[self.names[name]]]):
            return None
        name, theirs = names[0], self.names[names[0]]
        earlier = before.get(name) if before else None
        place = self._place(stage, self._layer(name), title.format(name), one[name], other[theirs], earlier)
        details = [f"In B it is {theirs}." * (name != theirs), place.detail]
        details.append(f"{len(names)} of {len(shared)} such tensors differ.")
        if stage == "update":
            first, second = self.one.options.get(name, {}), self.other.options.get(theirs, {})
            options = [key for key in first if second.get(key, first[key]) != first[key]]
            details += [f"Its {key} is {first[key]} in A, and {second[key]} in B." for key in options]
        place.detail = " ".join(filter(None, details))
        return place

    def _in_one_only(self, stage: Stage, one: Files, other: Files, title: str) -> Place | None:
        shared = {self.names.get(name) for name in one}
        alone = [("A", name) for name in one if self.names.get(name) not in other]
        for run, name in [*alone, *(("B", name) for name in other if name not in shared)]:
            return Place(stage, self._layer(name), title.format(name), detail=f"Only {run} has it.")
        return None

    def _place(
        self, stage: Stage, layer: str | None, name: str, one: Path, other: Path, before: Path | None = None
    ) -> Place:
        first, second = load(one), load(other)
        precisions = self.precisions if stage in ("forward", "backward") else ()
        size = size_of(first, second, precisions, load(before) if before else None)
        return Place(stage, layer, name, size, _forms(first, second))

    def _layer(self, tensor: str) -> str:
        return tensor.rpartition(".")[0] or self.one.model


def _first_parting(one: list[Value], other: list[Value]) -> Iterator[tuple[int, list[Value], list[Value]]]:
    """Where each has values that the other lacks. Values in one alone come from code that is divided otherwise."""
    matcher = SequenceMatcher(None, [value.file for value in one], [value.file for value in other], autojunk=False)
    for kind, start, stop, other_start, other_stop in matcher.get_opcodes():
        if kind == "replace":
            yield start, one[start:stop], other[other_start:other_stop]
            return


def _in_sample(one: Fields, other: Fields, with_padding: bool) -> Place | None:
    places = []
    for name, theirs in paired(one, other).items():
        first, second = one[name], other[theirs]
        if first == second:
            continue
        if isinstance(first, str) and isinstance(second, str):
            places.append(Place("data", None, name, detail=f"It is {first:.80} in A, and {second:.80} in B."))
        elif isinstance(first, Path) and isinstance(second, Path):
            tensors = [load(first).to_dense(), load(second).to_dense()]
            shared = tuple(slice(min(sizes)) for sizes in zip(*(tensor.shape for tensor in tensors), strict=False))
            size = size_of(tensors[0][shared], tensors[1][shared])
            if size or (with_padding and tensors[0].shape != tensors[1].shape):
                return Place("data", None, name, size, _forms(*tensors))
    return places[0] if places and with_padding else None  # A text may only be a file's path.


def _forms(one: torch.Tensor, other: torch.Tensor) -> str:
    return f"It is {form_of(one)} in A, and {form_of(other)} in B." * (form_of(one) != form_of(other))

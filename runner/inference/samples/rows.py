"""From a chunk of scores to the columns of `eval --samples`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from runner.assembly.data.facts import is_stream
from runner.data.folds import View
from runner.data.groups import groups_of
from runner.data.origins import origins
from runner.data.tables.names import SAMPLE_COLUMNS
from runner.inference.samples.watching import POSITION, Chunk
from runner.protocols import Dataset, Row

Columns = dict[str, np.ndarray | list[object]]


@dataclass
class ScoredSet:
    dataset: Dataset
    classes: Sequence[str] | None
    name: str | None = None  # among several validation sets
    fold: int | None = None  # if these are the samples that the run's fold has held out
    origin_names: Sequence[str] = ()  # of all the sets that share a file

    @cached_property
    def origin(self) -> Callable[[int], Row]:
        return origins(None if is_stream(self.dataset) else self.dataset)

    @cached_property
    def groups(self) -> np.ndarray | None:
        return None if is_stream(self.dataset) else groups_of(self.dataset)

    def class_names(self, count: int) -> list[str]:
        return list(map(str, self.classes if self.classes and len(self.classes) == count else range(count)))

    def columns(self, chunk: Chunk) -> Columns:
        positions, size = chunk[POSITION], len(chunk[POSITION])
        found: Columns = {"set": [self.name] * size} if self.name else {}
        found["index"] = self._indices(positions)
        rows = list(map(self.origin, positions.tolist())) if self.origin_names else []
        for name in self.origin_names:
            found[f"origin_{name}" if name in SAMPLE_COLUMNS or name in chunk else name] = [
                row.get(name) for row in rows
            ]
        found |= {} if self.groups is None else {"group": self.groups[positions].tolist()}
        found["loss"] = chunk.get("loss", np.full(size, None))
        found["count"] = counts(chunk)
        if "probabilities" in chunk:
            found |= self._classes(chunk)
        found |= {k: v for k, v in chunk.items() if k not in found and v.ndim == 1 and not k.startswith("_")}
        return found if self.fold is None else found | {"fold": np.full(size, self.fold)}

    def _indices(self, positions: np.ndarray) -> np.ndarray:
        if self.fold is None:
            return positions
        dataset: Any = self.dataset
        return np.asarray(dataset.indices if isinstance(dataset, View) else dataset.fold_indices)[positions]

    def _classes(self, chunk: Chunk) -> Columns:
        probabilities = chunk["probabilities"]
        names = self.class_names(probabilities.shape[1])
        known = np.array([*(names if self.classes else range(len(names))), None], object)
        found: Columns = {}
        for column, values in (("label", chunk.get("label")), ("prediction", predictions(chunk))):
            if values is not None and values.ndim == 1:
                found[column] = known[np.where((values >= 0) & (values < len(names)), values, -1)].tolist()
            elif values is not None:
                kinds, which = np.unique(values, axis=0, return_inverse=True)
                tags = np.array(["; ".join(names[at] for at in np.flatnonzero(kind)) for kind in kinds], object)
                found[column] = tags[which.ravel()].tolist()
        return found | {f"p_{name}": column for name, column in zip(names, probabilities.T, strict=True)}


def predictions(chunk: Chunk) -> np.ndarray:
    return chunk["prediction"] if "prediction" in chunk else chunk["probabilities"].argmax(1)


def counts(chunk: Chunk) -> np.ndarray:
    found = chunk.get("count", np.ones(len(chunk[POSITION]), np.int64))
    return found.astype(np.int64) if found.dtype == bool else found


def has_one_label(chunk: Chunk) -> bool:
    return "probabilities" in chunk and "label" in chunk and chunk["label"].ndim == 1


def as_rows(columns: Columns) -> Iterator[Row]:
    lists = [column.tolist() if isinstance(column, np.ndarray) else column for column in columns.values()]
    return (dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True))

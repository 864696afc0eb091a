"""`data.pack`: several examples in one window, in place of padding."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from runner.data.text.ragged import Ragged
from runner.introspection.members import read
from runner.protocols import DatasetMembers

T = TypeVar("T")


def windows_for(lengths: np.ndarray, context: int) -> Ragged:
    """The examples of each window, by best fit: the longest goes first, into the fullest window that has room."""
    windows: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # the keys of `with_room`, sorted
    for example in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[example])
        if (place := bisect_left(rooms, length)) == len(rooms):
            room, window = context, list[int]()
            windows.append(window)
        else:
            room = rooms[place]
            window = with_room[room].pop()
            if not with_room[room]:
                del with_room[room], rooms[place]
        window.append(example)
        if room - length not in with_room:
            insort(rooms, room - length)
        with_room.setdefault(room - length, []).append(window)
    # In the file's order, so that a validation of the first few batches does not get only the longest examples.
    return Ragged(sorted(map(sorted, windows)))


def packed(examples: Sequence[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """One item from several of (tokens, the token after each)."""
    tokens, following = zip(*examples, strict=True)
    positions = [torch.arange(len(row)) for row in tokens]
    return {"input_ids": torch.cat(tokens), "position_ids": torch.cat(positions), "targets": torch.cat(following)}


def is_packed(dataset: object) -> bool:
    """By the dataset's own word. A run's facts are of its training set, and `eval` may pack differently."""
    stated = read(DatasetMembers, dataset).facts
    return bool(callable(stated) and stated().get("packed"))


def unpacked(dataset: T) -> T:
    """The examples of packed instructions, one to an item. Any other dataset is returned as it is."""
    is_builtin = type(dataset).__module__ == "runner.data.text.instructions"
    return vars(dataset).get("unpacked", dataset) if is_builtin else dataset

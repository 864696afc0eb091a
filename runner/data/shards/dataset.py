"""The records of many files as one indexable data set."""

import inspect
import logging
import operator
import pkgutil
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import fields as fields_of
from functools import partial
from typing import Any

import numpy as np

from runner.config.checks import Count, check_value
from runner.data.digests import Digests
from runner.data.shards.index import Block, Index
from runner.data.shards.kinds import Record, kind_of
from runner.data.shards.lines import LINE
from runner.data.shards.records import find_files
from runner.errors import ConfigError, own_frames
from runner.loader.blocks import BlockOrder
from runner.loader.order import Order
from runner.protocols import Row

log = logging.getLogger(__name__)
Decode = Callable[[Record], Any]


class Shards:
    """An item is `decode(record)`. A process holds at most `window` blocks of records, which are shuffled together."""

    def __init__(
        self,
        files: str | Sequence[str],
        decode: Decode | str | None = None,
        *,
        fields: Sequence[str] | None = None,
        separator: str | None = LINE,
        window: Count = 64,
        classes: Sequence[str] | None = None,
    ) -> None:
        check_value("window", window, Count)
        if fields is not None and (isinstance(fields, str) or not fields):
            raise ConfigError(f"fields: {fields!r} is not valid. Give a list of names, or null for all.")
        self.decode, self.window, self.classes = _function(decode), window, classes
        self.files = find_files(files, "files")
        is_text = np.array([kind_of(path) == "text" for path in self.files])
        if separator != LINE and not is_text.any():
            raise ConfigError(f"separator would be ignored: {self.files[0]} is not plain text. Leave it out.")
        self._index = Index(self.files, None if fields is None else list(fields), separator)
        self._sizes = self._index.blocks["records"].astype(np.int64)
        self._bounds = np.append(0, self._sizes.cumsum())
        self._held: OrderedDict[int, Block] = OrderedDict()

        counts = np.bincount(self._index.blocks["file"], self._sizes, len(self.files))
        if len(empty := np.flatnonzero((counts == 0) & ~is_text)):
            log.warning(f"{self.files[empty[0]]} has no records. Files without any: {len(empty)} of {len(counts)}.")
        if separator not in (LINE, None) and counts[is_text].max() == 1:
            log.warning(f"separator: no line that is {separator!r} divides a file, so each is one record.")

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"There is no record {index} among {len(self)}.")
        index %= len(self)
        block = int(self._bounds.searchsorted(index, "right")) - 1
        place, record = self._block(block)(index - int(self._bounds[block]))
        if self.decode is None:
            return record
        try:
            item = self.decode(record)
        except Exception as error:
            raise ConfigError(
                f"{self._file_of(block)}, {place}: decode raised {type(error).__name__}: {error}{own_frames(error)}"
            ) from error
        if item is None:
            raise ConfigError(
                f"{self._file_of(block)}, {place}: decode gave None. It must give an item for every record, "
                "so take those that you do not want out of the files."
            )
        return item

    def origin(self, index: int) -> Row:
        block = int(self._bounds.searchsorted(index, "right")) - 1
        return {"input": str(self._file_of(block)), "place": self._block(block)(index - int(self._bounds[block]))[0]}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_held": OrderedDict()}

    def content_digests(self) -> Digests:
        return Digests(self._index.digest, self._index.digest)

    def facts(self) -> dict[str, int]:
        return {"shuffle_window": self.window}  # A resume with another would repeat some samples and miss others.

    def own_order(self, plain: Order) -> Order:
        if not plain.shuffle:
            return plain
        shared = {field.name: getattr(plain, field.name) for field in fields_of(Order)}
        return BlockOrder(**shared, sizes=self._sizes, window=self.window)

    def _file_of(self, block: int) -> str:
        return str(self.files[self._index.blocks["file"][block]])

    def _block(self, number: int) -> Block:
        if number not in self._held:
            if len(self._held) >= self.window:
                self._held.popitem(last=False)
            self._held[number] = self._index.read(number)
        self._held.move_to_end(number)
        return self._held[number]


def _function(decode: object) -> Decode | None:
    if decode is None:
        return None
    found = decode
    if isinstance(decode, str):
        try:
            found = pkgutil.resolve_name(decode)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f'decode: cannot find "{decode}" ({error}). Write the module and the name in it, such as mine.decode.'
            ) from error
    if not callable(found):
        raise ConfigError(f"decode: {decode!r} cannot be called. Give a function from a record to an item.")
    if inspect.isclass(found) and "__call__" in dir(found):
        raise ConfigError(
            f"decode: {found.__name__} is a class. Give an instance of it, or in a config a node with `_target_`."
        )
    # Hydra's own partial checks its target again at every call.
    return partial(found.func, *found.args, **found.keywords) if isinstance(found, partial) else found

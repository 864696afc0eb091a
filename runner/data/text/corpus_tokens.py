"""A source's documents as tokens in the cache, and reading runs of them back."""

import json
import os
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import TypeVar

import numpy as np

from runner.data.cache import cached_from, discard
from runner.data.digests import digest, file_digest
from runner.data.shards.records import read_records
from runner.data.text.tokenizers import Tokenizer
from runner.errors import ConfigError, RunError
from runner.system.progress import Ticker
from runner.system.seeding import mix

_VERSION = 2  # of what is in the cache
_PAGE = 2**12  # bytes. A file of tokens ends with the CRC of each page, so a read verifies only what it needs.
_PART_BYTES = 2**24  # Smaller files share an entry of the cache.
_BATCH_CHARACTERS = 2**19  # A Hugging Face tokenizer spreads each batch over the cores.
T = TypeVar("T")
SIDES = ("train", "val")


@dataclass(frozen=True)
class TokenSettings:
    """What decides a source's tokens, apart from its files."""

    key: str  # of the source, for messages
    field: str
    separator: str | None
    val_share: float
    tokenizer: Tokenizer
    start: int | None = None  # the token before each document

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.tokenizer.vocab_size <= 2**16 else "<u4")


class Tokens:
    """A source's training or validation documents, one after another, each followed by the end-of-text token."""

    def __init__(self, folders: Sequence[Path], side: str, dtype: np.dtype) -> None:
        notes = [json.loads((folder / "counts.json").read_bytes())[side] for folder in folders]
        self.paths, self.dtype = [str(folder / f"{side}.bin") for folder in folders], dtype
        self.starts = [0, *accumulate(note["tokens"] for note in notes)]
        self.documents: int = sum(note["documents"] for note in notes)
        self.digest = digest([note["digest"] for note in notes])

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        # Not mapped into memory, where every page that was ever read would count as the process's own.
        return np.frombuffer(b"".join(self._verified(*run) for run in self._runs(start, stop)), self.dtype)

    def read_ahead(self, start: int, stop: int) -> None:
        """Have the system fetch a block in one go, since its windows are about to be read in random order."""
        if hasattr(os, "posix_fadvise"):
            for _, file, size, offset in self._runs(start, stop):
                os.posix_fadvise(file, offset, size, os.POSIX_FADV_WILLNEED)

    def _verified(self, part: int, file: int, size: int, offset: int) -> bytes:
        total = (self.starts[part + 1] - self.starts[part]) * self.dtype.itemsize
        first, stop = offset // _PAGE, -(-(offset + size) // _PAGE)
        pages = os.pread(file, min(stop * _PAGE, total) - first * _PAGE, first * _PAGE)
        stored = os.pread(file, 4 * (stop - first), total + 4 * first)
        if len(stored) != 4 * (stop - first) or stored != _checksums(pages):
            raise self._lost(part)
        return pages[offset % _PAGE : offset % _PAGE + size]

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
        """Each part that holds some of these tokens, with its open file, and their size and offset in that."""
        while start < stop:
            part = bisect_right(self.starts, start) - 1
            end, width = min(stop, self.starts[part + 1]), self.dtype.itemsize
            try:
                file = os.open(self.paths[part], os.O_RDONLY)
            except FileNotFoundError:
                raise self._lost(part) from None
            try:
                yield part, file, (end - start) * width, (start - self.starts[part]) * width
            finally:
                os.close(file)
            start = end

    def _lost(self, part: int) -> RunError:
        discard(Path(self.paths[part]).parent)
        return RunError(
            f"The cached tokens in {self.paths[part]} are damaged or have been removed. "
            "Start or resume the run again, and runner makes them anew."
        )


def _checksums(pages: bytes) -> bytes:
    return b"".join([zlib.crc32(pages[at : at + _PAGE]).to_bytes(4) for at in range(0, len(pages), _PAGE)])


def tokenised(files: Sequence[Path], reading: TokenSettings) -> dict[str, Tokens]:
    """By side. Only files that the cache lacks are read."""
    settings = (_VERSION, reading.field, reading.separator, float(reading.val_share), reading.tokenizer.digest)
    ticker, folders = Ticker(), []
    parts = list(_grouped(files, os.path.getsize, _PART_BYTES))
    for number, part in enumerate(parts, 1):
        what = f"Tokenising {reading.key}, part {number:,} of {len(parts):,}"
        build = partial(_write, part, reading, ticker, what)
        folders.append(
            cached_from("tokens", part, [*settings, reading.start], build, [f"{side}.bin" for side in SIDES])
        )
    return {side: Tokens(folders, side, reading.dtype) for side in SIDES}


def _write(files: Sequence[Path], reading: TokenSettings, ticker: Ticker, what: str, folder: Path) -> None:
    documents, end = dict.fromkeys(SIDES, 0), (reading.tokenizer.end,)
    start = () if reading.start is None else (reading.start,)
    paths = {side: folder / f"{side}.bin" for side in SIDES}
    with paths["train"].open("wb") as train, paths["val"].open("wb") as val:
        found = (text for path in files for text in _documents(path, reading))
        for texts in _grouped(found, lambda document: len(document[0]), _BATCH_CHARACTERS):
            for (_, is_held), tokens in zip(texts, reading.tokenizer.encode_many([t for t, _ in texts]), strict=True):
                framed = np.fromiter(chain(start, tokens, end), reading.dtype, len(start) + len(tokens) + 1)
                (val if is_held else train).write(framed.data)
                documents[SIDES[is_held]] += 1
            ticker.say(f"{what}: {sum(documents.values()):,} documents.")
    notes = {
        side: {"documents": documents[side], "tokens": path.stat().st_size // reading.dtype.itemsize}
        | {"digest": file_digest(path)}
        for side, path in paths.items()
    }
    (folder / "counts.json").write_text(json.dumps(notes))
    for path in paths.values():
        with path.open("r+b") as file:
            file.write(b"".join(map(_checksums, iter(partial(file.read, 256 * _PAGE), b""))))


def _documents(path: Path, reading: TokenSettings) -> Iterator[tuple[str, bool]]:
    """Each text, and whether it is held out. The text alone decides, so that its copies all go to one side."""
    field = reading.field
    for place, record in read_records(path, [field], separator=reading.separator):
        where = f"{path}, {place}"
        if not isinstance(text := record[field], str):
            kind = "null" if text is None else f"a {type(text).__name__}"
            raise ConfigError(f'{where}: "{field}" is {kind}, not text. Fix the record, or set {reading.key}.field.')
        try:
            number = zlib.crc32(text.encode())
        except UnicodeEncodeError as error:
            raise ConfigError(
                f'{where}: "{field}" has an invalid Unicode character (a lone surrogate). Fix it.'
            ) from error
        if text:
            yield text, mix(0, number) < reading.val_share * 2**64


def _grouped(items: Iterable[T], size_of: Callable[[T], int], enough: int) -> Iterator[list[T]]:
    """Consecutive items in lists, each of which ends once its sizes add up to `enough`."""
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= enough:
            yield group
            group, size = [], 0
    if group:
        yield group

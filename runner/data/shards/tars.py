"""The records of WebDataset: neighbours in a tar file whose names are equal up to the first dot."""

import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Self

from runner.data.shards.kinds import RECORD_BYTES, RawRecord, Record, parse_json, too_large
from runner.errors import ConfigError

END = bytes(2 * tarfile.BLOCKSIZE)
_KEYS_KEPT = 50_000  # enough to notice that a file is out of order
_HEADER_BYTES = 2**20
_HEADER_TYPES = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE, b"X")
_PARSERS: dict[str, Callable[[bytes], object]] = {
    "txt": lambda raw: raw.decode("utf-8-sig"),
    "json": parse_json,
    "cls": int,
}


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"{error} at byte {tar.offset:,}") from None  # tarfile would pass over it.

    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:  # tarfile's hook for subclasses
        if self.type in _HEADER_TYPES and self.size > _HEADER_BYTES:  # It would read all of it.
            raise tarfile.ReadError(f"the header at byte {tar.offset:,} has more than 1 MiB")
        return super()._proc_member(tar)  # type: ignore[misc]


def raw_records(path: Path, file: IO[bytes]) -> Iterator[RawRecord]:
    key, end, reached = "", 0, 0
    start = size = 0  # of the sample. A sparse file has more bytes than it takes up.
    held: dict[str, bytes] = {}
    seen: set[str] = set()
    with tarfile.open(fileobj=file, mode="r|", tarinfo=_Header, ignore_zeros=True, encoding="utf-8") as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            reached = tar.offset
            folder, slash, name = member.name.rpartition("/")
            stem, _, field = name.partition(".")
            if member.isdir() or not stem or not field:  # WebDataset passes over these too.
                continue
            if not member.isfile() or not (content := tar.extractfile(member)):
                raise ConfigError(
                    f"{path}: {member.name} is not a plain file. Pack it with tar --dereference --hard-dereference."
                )
            if held and folder + slash + stem != key:
                yield RawRecord(key, held, end)
                held, start, size = {}, end, 0
                if len(seen) < _KEYS_KEPT:
                    seen.add(key)
            key, field = folder + slash + stem, field.lower()
            if key in seen or field in held:
                raise ConfigError(
                    f"{path}: {member.name} comes twice, or apart from the other files of its sample. "
                    "Give each sample a name of its own, and pack them with tar --sort=name."
                )
            if max(size := size + member.size, reached - start) > RECORD_BYTES:
                raise too_large(path, f"sample {key}")
            held[field], end = content.read(), reached
        if tar.offset == reached:
            raise tarfile.ReadError("the mark that ends a tar file is missing")
    if held:
        yield RawRecord(key, held, end)


def record(path: Path, entry: RawRecord) -> Record:
    fields: Record = {"__key__": entry.place}
    for field, raw in entry.raw.items():
        try:
            fields[field] = _PARSERS.get(field.rpartition(".")[2], bytes)(raw)
        except ValueError as error:
            raise ConfigError(f"{path}: cannot read {entry.place}.{field}: {error}. Fix or remove it.") from error
    return fields

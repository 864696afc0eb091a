"""The files at a mirror's URL, and `mirror.json`, which names those that count.

A store has no rename. So a file that the record names is never written over: its next version goes to its other
name, with or without `.next/` before it, and the record is written last.
"""

import json
import os
import posixpath
import secrets
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypedDict, TypeVar

from runner.errors import ConfigError, first_line, require
from runner.mirror.note import DOWNLOADED, RECORD, Note
from runner.mirror.snapshot import Held, snapshot, stamp_of
from runner.store.run_dir import FORMAT, check_format
from runner.system.files import atomic

T = TypeVar("T")
_NEXT = ".next/"
_DRAFT = f".{RECORD}.draft"
_BLOCK = 8 * 2**20
_AT_ONCE = 8  # files


class Entry(TypedDict):
    object: str  # its name at the mirror
    stamp: str  # of the local file
    crc: int


class Record(TypedDict):
    format: int
    token: str  # of the one directory that may write here
    files: dict[str, Entry]


class Taken(ConfigError):
    """The URL holds something that is not this directory's to write over."""


def download_token(record: Record) -> str:
    """A copy may take the mirror over only while that is as it was fetched, or it would write over newer files."""
    return f"{record['token']}{DOWNLOADED}{zlib.crc32(json.dumps(record['files'], sort_keys=True).encode()):x}"


def owns(note: Note, record: Record | None) -> bool:
    return record is not None and not {record["token"], download_token(record)}.isdisjoint(note.tokens)


class Remote:
    def __init__(self, url: str) -> None:
        self.url, self._is_claimed, self._has_only_draft = url, False, False
        try:
            self.fs, self.root = require("fsspec", "mirror").url_to_fs(url)
        except ImportError as error:
            advice = 'For s3://, pip install ".[mirror]" in runner\'s source directory.'
            raise ConfigError(f"{first_line(error).rstrip('.')}. {advice}") from error
        self._has_folders = not self.fs.async_impl  # The object stores have none, and write an object all at once.

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name)

    def read(self) -> Record | None:
        self.fs.invalidate_cache()
        try:
            record = json.loads(self._read_record())
            check_format(record["format"], Path(RECORD))
            for name, entry in record["files"].items():
                if not is_inside(name) or entry["object"] not in (name, _NEXT + name):
                    raise ValueError(f"it names {name!r}")
                entry["stamp"].split(), int(entry["crc"]), record["token"]
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Taken(f"{self.url}/{RECORD} is damaged, or runner did not write it ({error!r}).") from error
        return record

    def claim(self, directory: Path, may_replace: bool = False) -> Record:
        """Give the mirror a new token, so that any other copy of the run can no longer write to it."""
        record, note = self.read(), Note.read(directory)
        if record and self._is_claimed and record["token"] == note.tokens[-1]:
            return record
        if record and (record["files"] or self._is_claimed) and not (owns(note, record) or may_replace):
            raise self.taken()
        if record is None and set(self.fs.find(self.root)) - {self.path(_DRAFT)}:
            raise Taken(f"{self.url} holds other files, which are never overwritten. Choose an empty place.")
        note.tokens.append(secrets.token_hex(8))
        note.write(directory)  # first, so that the note fits the mirror wherever a kill comes
        record = Record(format=FORMAT, token=note.tokens[-1], files=record["files"] if record else {})
        self._commit(record)
        self._is_claimed, named = True, {self.path(entry["object"]) for entry in record["files"].values()}
        left_by_kills = {path for folder in ("checkpoints", _NEXT) for path in self.fs.find(self.path(folder))} - named
        each(self._remove, left_by_kills)
        return record

    def taken(self) -> Taken:
        return Taken(
            f"{self.url} holds another run, or this one as it was continued elsewhere, and is never overwritten.\n"
            f"Choose another URL, or continue from it: python -m runner resume {self.url} hydra.run.dir=NEW_DIR"
        )

    def update(self, directory: Path, may_replace: bool = False, settle: bool = False) -> None:
        """Upload what has changed. `settle`: then give every file its plain name, in a directory that is at rest."""
        if not self._pass(directory, may_replace, settling=False) and settle:
            self._pass(directory, may_replace, settling=True)

    def _pass(self, directory: Path, may_replace: bool, settling: bool) -> bool:
        """Return whether all files now have their plain names."""
        record = self.claim(directory, may_replace)
        old = record["files"]
        with snapshot(directory) as files:
            if not files.keys() & {"run.json", "sweep.json"}:  # Deleting a directory must not empty its mirror.
                return True

            def entry(name: str) -> Entry:
                was = old.get(name)
                if was and (was["object"] == name if settling else was["stamp"] == files[name].stamp):
                    return was
                return self._upload(files[name], _NEXT + name if was and was["object"] == name else name)

            new = dict(zip(files, each(entry, files), strict=True))
        if new != old:
            self.claim(directory)  # It may have been taken over meanwhile.
            self._commit({**record, "files": new})
            unused = {entry["object"] for entry in old.values()} - {entry["object"] for entry in new.values()}
            each(self._remove, map(self.path, unused))
        return all(name == entry["object"] for name, entry in new.items())

    def is_current(self, directory: Path) -> bool:
        record = self.read()
        there = {entry["object"]: entry["stamp"] for entry in record["files"].values()} if record else {}
        with snapshot(directory) as files:
            return there == {name: held.stamp for name, held in files.items()}

    def download(self, entry: Entry, target: Path) -> bool:
        """Return whether the file is there as the record describes it."""
        with suppress(FileNotFoundError), target.open("rb") as file:
            if stamp_of(file) == entry["stamp"]:
                return True
        size, *time = entry["stamp"].split()
        try:
            source = self.fs.open(self.path(entry["object"]), "rb")
        except FileNotFoundError:
            return False
        with source, atomic(target) as temporary:
            with temporary.open("wb") as copy:
                is_whole = _copy(source, copy, int(size)) == entry["crc"]
            if is_whole and len(time) == 1:  # So it has its stamp, and is not uploaded again.
                os.utime(temporary, ns=(int(time[0]), int(time[0])))
        return is_whole

    def _upload(self, held: Held, name: str) -> Entry:
        held.file.seek(0)
        self._make_folder(name)
        with self.fs.open(self.path(name), "wb") as target:
            return {"object": name, "stamp": held.stamp, "crc": _copy(held.file, target, held.size)}

    def _read_record(self) -> bytes:
        try:
            content, self._has_only_draft = self.fs.cat_file(self.path(RECORD)), False
        except FileNotFoundError:
            if self._has_folders:  # There a draft may be half written.
                raise
            content, self._has_only_draft = self.fs.cat_file(self.path(_DRAFT)), True
        return content

    def _commit(self, record: Record) -> None:
        """Some stores, such as rclone's, lose an object whose replacement is cut off. So they get the record twice."""
        content = json.dumps(record, indent=1).encode()
        if self._has_folders:
            self._make_folder(_DRAFT)
            self.fs.pipe_file(self.path(_DRAFT), content)
            self.fs.mv(self.path(_DRAFT), self.path(RECORD))
            return
        for name in (RECORD, _DRAFT) if self._has_only_draft else (_DRAFT, RECORD):
            self.fs.pipe_file(self.path(name), content)

    def _make_folder(self, name: str) -> None:
        if self._has_folders:
            self.fs.makedirs(posixpath.dirname(self.path(name)), exist_ok=True)

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(path)
        with suppress(OSError):
            while self._has_folders and (path := posixpath.dirname(path)) != self.root:
                self.fs.rmdir(path)  # until one is not empty


def is_inside(name: str) -> bool:
    return not posixpath.isabs(name) and ".." not in name.split("/")


def each(work: Callable[[str], T], names: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(work, names))


def _copy(source: BinaryIO, target: BinaryIO, size: int) -> int:
    """Copy `size` bytes, and return their CRC-32."""
    crc = 0
    while size and (block := source.read(min(size, _BLOCK))):
        target.write(block)
        crc, size = zlib.crc32(block, crc), size - len(block)
    return crc

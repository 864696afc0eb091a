"""The folders under `checkpoints/shards/`: reading, sharing and removing them.

A sharded checkpoint's `.pt` file is written last and names its folder, which never changes. So that small file is
replaced, linked, set aside and removed just as a whole one is, and a folder lasts for as long as a file names it.
"""

import json
import re
import shutil
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TypedDict

import torch

from runner.checkpoint.shards.lazy_tensor import LazyTensor, StoredRows
from runner.checkpoint.shards.single_files import METADATA, read_header
from runner.checkpoint.shards.tree import KeyPath, mapped
from runner.system.files import sync

SHARDS = "shards"
ELSEWHERE = "in the checkpoint's shards"  # stands in the `.pt` file for a tensor


class Index(TypedDict):
    """A sharded checkpoint has this under `shards`."""

    folder: str
    files: dict[str, tuple[int, int]]  # size and CRC-32
    tensors: dict[str, tuple[KeyPath, tuple[int, ...], torch.dtype]]  # by their names in the files


def folder_of(path: Path, index: Index) -> Path:
    if not re.fullmatch(r"\d+-\w+", index["folder"]) or any(Path(name).name != name for name in index["files"]):
        raise ValueError("it names files outside its folder")
    return path.resolve().parent / SHARDS / index["folder"]


def checksum(path: Path) -> int:
    found = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            found = zlib.crc32(block, found)
    return found


def require_files(folder: Path, index: Index) -> None:
    for name, (size, _) in index["files"].items():
        if not (folder / name).exists():
            raise ValueError(f"{SHARDS}/{folder.name}/{name}, which belongs beside it, is missing")
        if (folder / name).stat().st_size != size:
            raise ValueError(f"wrong size of {SHARDS}/{folder.name}/{name}")


def with_shards(path: Path, content: dict[str, Any], share: slice) -> dict[str, Any]:
    """The `content` of `path` with a `LazyTensor` for each tensor in the shards. `share`: the files to verify."""
    index: Index = content["shards"]
    folder = folder_of(path, index)
    require_files(folder, index)
    for name in sorted(index["files"])[share]:
        if checksum(folder / name) != index["files"][name][1]:
            raise ValueError(f"wrong checksum in {SHARDS}/{folder.name}/{name}")
    pieces = defaultdict(list)
    for name in index["files"]:
        with (folder / name).open("rb") as file:
            header, start = read_header(file)
        offsets = json.loads(header.pop(METADATA)["DCP_SHARDING_INFO"])
        for key, entry in header.items():
            first = offsets[key]["saved_offsets"][0]
            rows = range(first, first + entry["shape"][0])
            pieces[key].append(StoredRows(folder / name, start + entry["data_offsets"][0], rows))
    tensors = {}
    for key, (place, shape, dtype) in index["tensors"].items():
        if sum(len(piece.rows) for piece in pieces[key]) != shape[0]:
            raise ValueError(f"its shards do not add up to {key}")
        tensors[place] = LazyTensor(shape, dtype, pieces[key])
    return mapped(content, tensors.get) | {"shards": index, "folder": str(folder)}


def storable(content: dict[str, Any]) -> dict[str, Any]:
    """What `read_checkpoint` gave, as its `.pt` file holds it."""

    def change(_: KeyPath, value: Any) -> Any:
        return value if not isinstance(value, LazyTensor) else ELSEWHERE if "shards" in content else value.read()

    return mapped({key: value for key, value in content.items() if key != "folder"}, change)


def index_of(path: Path) -> Index | None:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True).get("shards")


def drop_unnamed(checkpoints: Path) -> None:
    """Remove the folders that no checkpoint names, such as one that a kill left. No save may be under way."""
    for folder in unnamed(checkpoints):
        shutil.rmtree(folder, ignore_errors=True)


def unnamed(checkpoints: Path, without: Collection[Path] = ()) -> Iterator[Path]:
    """The folders that no checkpoint names, once those of `without` are gone."""
    if not (checkpoints / SHARDS).is_dir():
        return
    named, steps = set(), set()
    for path in set(checkpoints.glob("*.pt*")).difference(without):
        try:
            status = path.stat()
            named.add(_folder_named(path, status.st_ino, status.st_mtime_ns))
        except Exception:  # Its tensors may be sound, or the failure may pass.
            if step := re.search(r"_(\d+)\.pt(\.damaged)?$", path.name):
                steps.add(step[1])
            elif path.name == "best.pt":
                return
    for folder in (checkpoints / SHARDS).iterdir():
        ours = re.fullmatch(r"(\d+)-\w+", folder.name)
        if ours and folder.name not in named and ours[1] not in steps:
            yield folder


@lru_cache(4096)
def _folder_named(path: Path, *version: int) -> str | None:
    index = index_of(path)
    return index["folder"] if index else None


def sync_folder(folder: Path) -> None:
    """Flushes the folder's entries to disk, so that they survive any power cut that the `.pt` file survives."""
    for path in (folder, folder.parent, folder.parent.parent):
        sync(path)

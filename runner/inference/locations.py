"""Pointing the config node of a built-in data set at other files, or at another part of its files."""

import glob
import logging
from contextlib import suppress
from pathlib import Path

from runner.assembly.data.image_sets import layout_of
from runner.assembly.data.splits import BOXES, COCO, FOLDER, HELD_OUT, MASKS, ROWS, SPLITTING, TEXT
from runner.errors import ConfigError
from runner.inference.box_locations import Node, coco_at, whole_boxes

log = logging.getLogger(__name__)


def location(node: Node) -> Path | None:
    """What a built-in reader of users' files reads."""
    if node.get("_target_") not in SPLITTING:
        return None
    place = node.get("val_path") if node.get("split") == "val" else None
    return Path(place or node.get("path") or node["root"]).expanduser().resolve()


def pointed_at(node: Node, path: Path, before: Node | None = None) -> Node:
    """`before` is the node as the run had it, where the command may have changed it."""
    kind = node.get("_target_")
    if kind == FOLDER:
        return node | _images_at(node, path, before or node)
    if kind in (*ROWS, TEXT):
        return node | {"val_path" if node.get("val_path") else "path": str(path)}
    if kind == HELD_OUT:
        return _corpus_at(node, path)
    if kind == COCO:
        return coco_at(node, path)
    if str(kind).startswith("runner.data.") and "root" in node:
        return node | {"root": str(path)}
    raise ConfigError(
        "--data is for image folders, masks, tables, text, and boxes, and this run's data is none of them. "
        "Name other data by its own keys, as in data.val.<argument>=..., or give a data set to Result.evaluate."
    )


def whole(node: Node) -> Node:
    """All that is at the node's location, unless that has splits of its own."""
    kind, place = node.get("_target_"), location(node)
    assert place
    if kind == FOLDER:
        from runner.data.images.folder import has_split

        return node if has_split(place, node["split"], **layout_of(node)) else node | {"split": "all"}
    if kind == MASKS:
        from runner.data.images.mask_layouts import mask_splits

        return node if place.is_dir() and node["split"] in mask_splits(place) else node | {"split": "all"}
    if kind in BOXES:
        return whole_boxes(node, place)
    if kind in ROWS:
        return node | {"split": "all", "path": str(place), "val_path": None}
    return node | {"split": "all"} if kind == TEXT else node


def source_with(corpus: Node, path: Path) -> str | None:
    """The source of a corpus that has the file, or a file in the folder."""
    from runner.data.shards.records import find_files

    for name, entry in corpus.get("sources", {}).items():
        with suppress(ConfigError):  # Its files may be gone.
            if entry and any(file.resolve().is_relative_to(path.resolve()) for file in find_files(entry["files"], "")):
                return str(name)
    return None


def _corpus_at(node: Node, path: Path) -> Node:
    name = source_with(node, path) or node["source"]
    log.info(
        f"{path} is read by the field and the separator of data.sources.{name}. Override those keys if this data "
        "differs."
    )
    entry = node["sources"][name] | {"files": glob.escape(str(path)) + ("/**/*" if path.is_dir() else "")}
    return node | {"sources": {name: entry}, "source": name, "val_share": 1, "max_tokens": None}


def _images_at(node: Node, path: Path, before: Node) -> Node:
    """The run's labels never go with other images: those may have the same ids."""
    if path.is_file():
        return {
            "root": node["root"] if node["root"] != before.get("root") else str(path.parent),
            "labels": str(path.absolute()),
        }
    labels, root = node.get("labels"), location(before)
    if not labels or labels != before.get("labels") or path.resolve() == root:
        return {"root": str(path)}
    file = Path(labels).expanduser()
    inside = file.resolve().relative_to(root) if root and file.resolve().is_relative_to(root) else file
    if not inside.is_absolute() and (path / inside).is_file():
        return {"root": str(path), "labels": str((path / inside).absolute())}
    return {"root": str(path), "labels": None, "file_column": None, "label_column": None, "split_by": None}

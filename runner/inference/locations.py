"""Pointing the config node of a built-in data set at other files, or at another part of its files."""

from pathlib import Path
from typing import Any

from runner.build.splits import CUT, FOLDER, MASKS, TABLE, TEXT
from runner.errors import ConfigError

Node = dict[str, Any]
VOC, COCO = "runner.data.voc.VOC", "runner.data.coco.COCO"


def location(node: Node) -> Path | None:
    """What a built-in reader of users' files reads."""
    if node.get("_target_") not in (*CUT, VOC, COCO):
        return None
    place = node.get("val_path") if node.get("split") == "val" else None
    return Path(place or node.get("path") or node["root"]).expanduser().resolve()


def pointed_at(node: Node, path: Path) -> Node:
    kind = node.get("_target_")
    if kind in (TABLE, TEXT):
        return node | {"val_path" if node.get("val_path") else "path": str(path)}
    if kind == COCO and not (path / node["annotations"]).is_file():
        return node | _coco_files(path)
    if kind in (FOLDER, VOC, COCO) or (str(kind).startswith("runner.data.") and "root" in node):
        return node | {"root": str(path)}
    raise ConfigError(
        "--data is for image folders, masks, tables, text, VOC and COCO, and this run's data is none of them. "
        "Name other data by its own keys, as in data.val.<argument>=..., or give a data set to Result.evaluate."
    )


def whole(node: Node) -> Node:
    """All that is at the node's location, unless that has splits of its own."""
    kind, place = node.get("_target_"), location(node)
    assert place
    if kind == FOLDER:
        from runner.data.image_folder import split_folder

        return node if split_folder(place, node["split"]) else node | {"split": "all"}
    if kind == MASKS:
        return node if (place / node["split"]).is_dir() else node | {"split": "all"}
    if kind == VOC:
        return node if (place / "ImageSets" / "Main").is_dir() else node | {"split": None}
    if kind == TABLE:
        return node | {"split": "all", "path": str(place), "val_path": None}
    return node | {"split": "all"} if kind == TEXT else node


def _coco_files(path: Path) -> Node:
    """An annotation file, or a folder with just one. Its images are beside it, or in images/ or in a folder like it."""
    files = [path] if path.is_file() else sorted([*path.glob("*.json"), *path.glob("annotations/*.json")])
    if len(files) != 1:
        raise ConfigError(f"--data: {path} has {len(files)} JSON files. Name the file with the annotations.")
    (file,) = files
    root = file.parent.parent if file.parent.name == "annotations" else file.parent
    images = next(name for name in (file.stem.rpartition("_")[2], "images", ".") if (root / name).is_dir())
    return {"root": str(root), "annotations": str(file), "images": images}

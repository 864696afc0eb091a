"""Pointing the config node of a reader of boxes at other files, or at another part of its files."""

from pathlib import Path
from typing import Any

from runner.assembly.data.splits import COCO, VOC, YOLO
from runner.errors import ConfigError

Node = dict[str, Any]


def as_test(node: Node) -> Node:
    return node | {"split": "test"} | ({"side": "test"} if node["_target_"] == VOC else {})


def coco_at(node: Node, path: Path) -> Node:
    """A root laid out like the run's, an annotation file, or any export."""
    from runner.data.detection import coco

    if (path / node["annotations"]).is_file():
        return node | {"root": str(path)}
    if path.is_dir() and len(files := coco.annotation_files(path)) == 1 and node.get("split") != "test":
        path = files[0]
    if path.is_dir():
        side, other = ("train", "val") if node.get("split") == "train" else ("val", "train")
        names = ("images", "annotations", "paired_images", "paired_annotations")
        usual = dict(zip(names, (*coco.USUAL[side], *coco.USUAL[other]), strict=True))
        return node | usual | {"root": str(path), "split": node.get("split") or "val"}
    if node.get("split") == "test":
        raise ConfigError("--data names one file, which is scored whole. Leave out --split.")
    root = path.parent.parent if path.parent.name == "annotations" else path.parent
    file = {"root": str(root), "annotations": str(path), "images": str(coco.images_of(path))}
    if not node.get("split"):
        return node | file
    # Named for both sides, the file is cut again if it proves to be the one that the run cut.
    paired = {"paired_images": file["images"], "paired_annotations": str(path), "recut": node["split"] == "val"}
    return node | file | paired


def whole_boxes(node: Node, root: Path) -> Node:
    """All that is at `root`, unless that has a validation set of its own."""
    from runner.data.detection import coco, labelme, voc, yolo

    kind = node["_target_"]
    if (node.get("side") if kind == VOC else node.get("split")) == "test":
        return node
    if kind == VOC:
        sources = voc.sources(root, node.get("paired"), node["split"])
    elif kind == COCO:
        if not node.get("split"):
            return node
        paired = node.get("paired_images"), node.get("paired_annotations")
        sources = coco.sources(root, paired, (node["images"], node["annotations"]))
    else:
        sources = (yolo if kind == YOLO else labelme).sources(root)
    if (val := sources("val")) and val != sources("train"):
        return node
    if kind != VOC:
        return node | {"split": "all"}
    return node | {"side": "all", "split": node["split"] if val else None, "paired": node.get("paired") or "train"}

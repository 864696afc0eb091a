"""Finding each image's mask, in the folders and under the names that datasets come with."""

import logging
import re
from collections.abc import Iterator
from itertools import product, takewhile
from pathlib import Path

from runner.data.images.reading import list_images
from runner.data.images.split_folders import named_splits, subfolders
from runner.data.text_files import read_text
from runner.errors import ConfigError

log = logging.getLogger(__name__)
Pair = tuple[Path, Path]
Named = dict[Path, Path]  # files by their path in the folder, without the extension
_IMAGES = ("images", "image", "imgs", "img", "jpegimages")
# In DRIVE, mask/ is only the camera's field of view.
_MASKS = ("masks", "1st_manual", "mask", "segmentationclass", "labels", "label", "annotations", "gt", "ground_truth")
_BESIDE = re.compile(r".+[-_.](mask|label|seg|gt)", re.IGNORECASE)  # a mask in the folder of its image
_MAX_MIB = 64


def mask_splits(root: Path) -> dict[str, Path]:
    """The folder of each split, or VOC's list of its names. A folder with a plain name counts even without images/."""
    folders = named_splits(root, lambda folder: folder.name in ("train", "val", "test") or _child(folder, _IMAGES))
    lists = {split: root / "ImageSets" / "Segmentation" / f"{split}.txt" for split in ("train", "val", "test")}
    lists = {split: path for split, path in lists.items() if path.is_file()}
    return folders or (lists if "train" in lists and _is_voc(root) else {})


def pairs_of(root: Path, split: str) -> tuple[list[Pair], bool]:
    """The files of `split`, and whether those must still be split by the seed."""
    splits = mask_splits(root)
    is_shared = split != "test" and (split == "all" or "val" not in splits)
    place = splits.get("train", root) if is_shared else splits.get(split, root / split)
    if place.is_file():
        return _pairs(root, False) if split == "all" else _listed(root, place), is_shared
    return _pairs(place, announce=split == "train"), is_shared


def _child(folder: Path, names: tuple[str, ...]) -> Path | None:
    if (folder / names[0]).is_dir():
        return folder / names[0]
    children = subfolders(folder) if folder.is_dir() else []
    return next((child for name in names for child in children if child.name.lower() == name), None)


def _is_voc(folder: Path) -> bool:
    masks = _child(folder, _MASKS)
    return masks is not None and masks.name.lower() == "segmentationclass"


def _listed(root: Path, path: Path) -> list[Pair]:
    pairs = {image.stem: (image, mask) for image, mask in _pairs(root, False)}
    names = sorted({line.strip() for line in read_text(path, _MAX_MIB, None).splitlines()} - {""})
    for name in names:
        if name not in pairs:
            raise ConfigError(f'{path} lists "{name}", which has no image or no mask. Add them, or remove the line.')
    return [pairs[name] for name in names]


def _pairs(folder: Path, announce: bool) -> list[Pair]:
    of_images, of_masks = _child(folder, _IMAGES), _child(folder, _MASKS)
    if of_images and of_masks and announce and not _is_voc(folder):
        if others := [each.name for each in subfolders(folder) if each not in (of_images, of_masks)]:
            log.info(f"The masks are those in {of_masks}. Not read: {', '.join(others)}. To use one, name it masks.")
    elif not of_masks and (beside := folder.parent / f"{folder.name}_masks").is_dir():
        of_images, of_masks = folder, beside
    if of_images and of_masks:
        images, masks = _by_name(of_images), _by_name(of_masks)
    else:
        of_images = of_masks = of_images or folder
        files = list_images(of_images, quiet=True)
        masks = _by_name(of_masks, [file for file in files if _BESIDE.fullmatch(file.stem)])
        images = _by_name(of_images, [file for file in files if not _BESIDE.fullmatch(file.stem)]) if masks else {}
    if not (images and masks):
        raise ConfigError(
            f"data.root: there are no {'masks' if images else 'images with masks'} in {folder}. It needs images/ and "
            "masks/ side by side, or image/ and label/, or VOC's JPEGImages/ and SegmentationClass/."
        )
    if images.keys() != masks.keys():
        images, masks = max(product(_shortened(images), _shortened(masks)), key=lambda two: len(two[0].keys() & two[1]))
    if _is_voc(folder) and masks.keys() < images.keys():  # Most of VOC's images have only boxes.
        if announce:
            log.info(f"{len(images) - len(masks):,} images have no mask in {of_masks}, and are skipped.")
        images = {name: file for name, file in images.items() if name in masks}
    for name in sorted(images.keys() ^ masks.keys()):
        file, lacking = (images[name], of_masks) if name in images else (masks[name], of_images)
        raise ConfigError(
            f"{file} has no file of the same name in {lacking}. Add that, or remove this one. The names may differ "
            "by a prefix or a suffix that all masks have, such as _mask."
        )
    return [(image, masks[name]) for name, image in images.items()]


def _by_name(folder: Path, files: list[Path] | None = None) -> Named:
    found: Named = {}
    for file in list_images(folder) if files is None else files:
        if (other := found.setdefault(file.relative_to(folder).with_suffix(""), file)) != file:
            raise ConfigError(f"{file} and {other.name} have the same name. Rename or remove one.")
    return found


def _shortened(files: Named) -> Iterator[Named]:
    """The files as they are named, and without the words that all names begin or end with."""
    names = [path.name for path in files]
    for first, last in product(_cuts(names), _cuts([name[::-1] for name in names])):
        if all(len(name) > first + last for name in names):
            yield {path.parent / path.name[first : len(path.name) - last]: file for path, file in files.items()}


def _cuts(names: list[str]) -> list[int]:
    # Digits belong to the ids, even where all ids share them. Dropping them could pair unrelated files.
    letters = zip(min(names), max(names), strict=False)
    shared = "".join(one for one, _ in takewhile(lambda two: two[0] == two[1] and not two[0].isdigit(), letters))
    return sorted({0, len(shared), *(match.end() for match in re.finditer(r"[-_. ]", shared))})

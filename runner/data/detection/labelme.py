"""labelme's own format: a JSON file for each image."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.data.detection.boxes import Annotated, Box, BoxDataset, Frame, enclosing
from runner.data.detection.fields import class_name, number, path_text, read_json, stated_size
from runner.data.detection.image_finder import ImageFinder, written_path
from runner.data.detection.splits import AnnotationSet, SetFinder, Side, choose, collection, files_under
from runner.data.images.reading import list_images
from runner.data.limits import check_folder
from runner.errors import ConfigError

log = logging.getLogger(__name__)
MAX_MIB = 512  # A file may hold its image too.
_AREAS = ("rectangle", "polygon", "circle", "mask", "oriented_rectangle", "rotation")
_NO_AREAS = ("point", "points", "line", "linestrip")


class Labelme(BoxDataset):
    """A shape becomes the box around it; shapes with one label and one group are one object."""

    def __init__(
        self,
        root: str,
        split: Side,
        classes: Sequence[str] | None = None,
        flip: bool = False,
        box_frame: Frame = "auto",
        val_share: float | None = None,
        seed: int = 0,
    ) -> None:
        base = check_folder("data.root", root)
        source, cut = choose(sources(base), base, split, val_share, seed)
        finder, entries = ImageFinder(source.images), []
        skipped: list[str] = []
        for path in source.files:
            try:
                entries.append(_read(read_json(path, MAX_MIB, "a labelme file"), path, finder, skipped))
            except (KeyError, TypeError, AttributeError, RecursionError) as error:
                problem = f"an entry lacks {error}" if isinstance(error, KeyError) else str(error)
                raise ConfigError(f"{path} is not in labelme's format: {problem}. Correct it, or move it.") from error
        if skipped:
            log.warning(f"{len(skipped)} points, lines and __ignore__ shapes are skipped. The first is {skipped[0]}.")
        annotated = {entry.image.resolve() for entry in entries}
        if bare := [image for image in list_images(source.images, quiet=True) if image.resolve() not in annotated]:
            log.warning(f"{len(bare)} images have no JSON file and are skipped. The first is {bare[0]}.")
        names = sorted({box.name for entry in entries for box in entry.boxes})
        if classes is None and not names:
            raise ConfigError(f"data.root: the annotations in {source.name} have no objects.")
        super().__init__(entries, classes, flip, box_frame, cut, found=names)


def sources(root: Path) -> SetFinder:
    def source(side: str) -> AnnotationSet | None:
        folder = collection(root, side)
        return AnnotationSet(str(folder), files, folder) if folder and (files := files_under(folder, ".json")) else None

    return source


def _read(content: Any, path: Path, finder: ImageFinder, skipped: list[str]) -> Annotated:
    objects: dict[tuple[str, object], list[float]] = {}
    for index, shape in enumerate(content["shapes"]):
        where = f"{path}: shapes[{index}]"
        name, kind = class_name(shape["label"], where), str(shape.get("shape_type") or "polygon").strip().lower()
        if kind in _NO_AREAS or name == "__ignore__":
            skipped.append(where)
            continue
        if kind not in _AREAS:
            raise ConfigError(f'{where}: the shape_type "{kind}" is unknown. Use one of {", ".join(_AREAS)}.')
        points = shape["points"]
        if len(points) < 2 or any(not isinstance(point, list) or len(point) != 2 for point in points):
            raise ConfigError(f"{where}: points must be two or more of [x, y].")
        values = [number(value, f"{where}: points") for point in points for value in point]
        if kind == "circle":
            x, y, radius = *values[:2], math.dist(values[:2], values[2:4])
            values = [x - radius, y - radius, x + radius, y + radius]
        group = shape.get("group_id")
        objects.setdefault((name, index if group in (None, "") else str(group)), []).extend(values)
    written = content["imagePath"]
    # imagePath goes stale when both files are renamed, and may then name another's image.
    twins = [image for image in finder.by_stem.get(written_path(path.name).stem, ()) if image.parent == path.parent]
    image = twins[0] if len(twins) == 1 else finder.find(path_text(written, str(path)), str(path), path.parent)
    size = stated_size(content.get("imageWidth"), content.get("imageHeight"), str(path))
    return Annotated(image, str(path), size, [Box(name, enclosing(values)) for (name, _), values in objects.items()])

"""Writing small VOC sets."""

from pathlib import Path

import numpy as np
from PIL import Image


def voc_object(name, corners, extra=""):
    sides = "".join(
        f"<{side}>{value}</{side}>" for side, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    return f"<object><name>{name}</name>{extra}<bndbox>{sides}</bndbox></object>"


def write_voc(name, objects, image=None, size=None, **options):
    """Add an image to voc/, in both its train and its val split."""
    image = image or Image.new("RGB", (40, 30))
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        Path("voc", folder).mkdir(parents=True, exist_ok=True)
    image.save(f"voc/JPEGImages/{name}.png", **options)
    width, height = size or image.size
    head = f"<path>C:\\stale\\{name}.jpg</path><size><width>{width}</width><height>{height}</height></size>"
    Path(f"voc/Annotations/{name}.xml").write_text(f"<annotation>{head}{''.join(objects)}</annotation>")
    names = "\n".join(sorted(path.stem for path in Path("voc/Annotations").iterdir()))
    for split in ("train", "val"):
        Path(f"voc/ImageSets/Main/{split}.txt").write_text(names)


def write_rectangles(count, side, reach, box, empty):
    """Dark images with one red or green `box` each, which begins within `reach`. Image number `empty` has no label."""
    rng, (width, height) = np.random.default_rng(0), box
    for index in range(count):
        pixels, (left, top) = rng.integers(50, size=(side, side, 3), dtype=np.uint8), rng.integers(reach, size=2)
        pixels[top : top + height, left : left + width, index % 2] = 255
        objects = [voc_object(("red", "green")[index % 2], (left, top, left + width, top + height))]
        write_voc(str(index), [] if index == empty else objects, Image.fromarray(pixels))

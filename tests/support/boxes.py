"""Writing small VOC sets."""

from pathlib import Path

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

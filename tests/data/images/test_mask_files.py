import logging
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from runner.data.images.masks import Masks
from runner.errors import ConfigError

pytestmark = pytest.mark.usefixtures("workspace")
COLOURS = np.array([[0, 0, 0], [255, 255, 255], [0, 128, 0]], np.uint8)
LABELS = np.random.RandomState(0).randint(0, 3, (6, 8, 8))


def write(image="set/images/{}.jpg", mask="set/masks/{}.png", form=np.uint8, labels=LABELS):
    for index, values in enumerate(labels):
        stored = form(values)
        stored = stored if isinstance(stored, Image.Image) else Image.fromarray(stored)
        for path, picture in ((image, Image.new("RGB", (8, 8))), (mask, stored)):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            picture.save(path.format(index))


def read(split="all", **arguments):
    return np.stack([mask for _, mask in Masks("set", split, size=8, **arguments)])


def with_palette(values):
    mask = Image.fromarray(np.uint8(2 - values))
    mask.putpalette(COLOURS[::-1].tobytes())
    return mask


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}_mask.png"),
        ("images/{}_sat.jpg", "masks/{}_gtFine_labelIds.png"),
        ("Images/img_{}.jpg", "Masks/mask_{}.png"),
        ("images/scan.{}.jpg", "masks/scan.{}.mask.png"),
        ("image/{}.png", "label/{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("{}.tif", "{}_mask.tif"),
        ("train/image/{}.png", "train/label/{}.png"),
        ("train/{}.jpg", "train_masks/{}_mask.png"),
    ],
)
def test_each_image_finds_its_mask(image, mask):
    write(f"set/{image}", f"set/{mask}")
    assert (read() == LABELS).all()


def test_the_labels_of_drive_are_not_its_field_of_view(caplog):
    write("set/images/{}_training.png", "set/1st_manual/{}_manual.png")
    Path("set/mask").mkdir()
    assert (read() == LABELS).all()
    with caplog.at_level("INFO", "runner"):
        read("train")
    assert "1st_manual. Not read: mask." in caplog.text


def test_names_that_differ_in_their_numbers_are_not_paired():
    write("set/images/2020_{}.jpg", "set/masks/2021_{}.png")
    with pytest.raises(ConfigError, match="no file of the same name"):
        read()


def test_voc_has_its_own_split_and_images_without_masks():
    write("set/JPEGImages/{}.jpg", "set/SegmentationClass/{}.png")
    Image.new("RGB", (8, 8)).save("set/JPEGImages/boxes_only.jpg")
    (lists := Path("set/ImageSets/Segmentation")).mkdir(parents=True)
    (lists / "train.txt").write_text("0\r\n2\r\n4\r\n")
    (lists / "val.txt").write_text("5\n1\n")
    assert (read("train") == LABELS[::2]).all() and (read("val") == LABELS[[1, 5]]).all()
    (lists / "val.txt").write_text("9\n")
    with pytest.raises(ConfigError, match=r'val\.txt lists "9"'):
        read("val")


@pytest.mark.parametrize(
    ("suffix", "form", "values"),
    [
        ("png", lambda x: Image.fromarray(np.uint8(x)).convert("RGB"), None),
        ("png", lambda x: Image.fromarray(np.uint8(x * 127)).convert("RGBA"), [0, 127, 254]),
        ("tif", np.uint16, None),
        ("tif", np.float32, None),
        ("tif", lambda x: np.int32(x - 1), [-1, 0, 1]),
        ("bmp", np.uint8, None),
        ("png", COLOURS.__getitem__, None),
        ("tif", COLOURS.__getitem__, COLOURS.tolist()),
        ("png", with_palette, ["#000000", "#FFFFFF", "#008000"]),
    ],
)
def test_every_way_to_save_a_mask_gives_its_classes(suffix, form, values):
    write(mask=f"set/masks/{{}}.{suffix}", form=form)
    assert (read(values=values) == LABELS).all()


def test_colours_keep_their_classes_in_a_split_that_lacks_one():
    write("set/train/images/{}.jpg", "set/train/masks/{}.png", COLOURS.__getitem__)
    write("set/val/images/{}.jpg", "set/val/masks/{}.png", COLOURS.__getitem__, LABELS % 2)
    assert (classes := Masks("set", "train").classes) == ["#000000", "#ffffff", "#008000"]
    assert (read("val", classes=classes) == LABELS % 2).all()
    with pytest.raises(ConfigError, match=r"data.values=\[\[0,0,0\],\[255,255,255\],\[0,128,0\]\]"):
        Masks("set", "train", ["sky", "snow", "grass"])
    assert (read("train", ignore_label=[0, 128, 0]) == np.where(LABELS == 2, -100, LABELS)).all()


@pytest.mark.parametrize("arguments", [{"classes": ["ground", "road"]}, {"values": [0, 1]}])
def test_named_classes_do_not_hide_that_255_is_one_of_them(arguments):
    write(labels=LABELS % 2 * 255)
    with pytest.raises(ConfigError, match=r"data.values=\[0,255\]"):
        Masks("set", "train", **arguments)


def test_a_class_without_pixels_is_named(caplog):
    write(labels=np.where(LABELS == 2, 255, LABELS))
    with caplog.at_level(logging.WARNING):
        Masks("set", "train", ["ground", "road"])
        assert not caplog.text
        Masks("set", "train", ["ground", "road", "river"])
    assert 'no pixel of "river"' in caplog.text and "255 are ignored" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "form", "words"), [("jpg", np.uint8, "is a JPEG"), ("tif", lambda x: np.float32(x / 2), "fractions")]
)
def test_a_mask_without_exact_values_is_refused(suffix, form, words):
    write(mask=f"set/masks/{{}}.{suffix}", form=form)
    with pytest.raises(ConfigError, match=words):
        read()

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from runner.data.detection.coco import COCO
from runner.data.detection.voc import VOC
from runner.errors import ConfigError
from tests.support.boxes import voc_object, write_voc
from tests.support.runs import shared


def test_bccd_is_read_whole(caplog):
    dataset = VOC(str(shared("data/bccd")), "trainval")
    names = shared("data/bccd/ImageSets/Main/trainval.txt").read_text().split()
    objects = sum(shared(f"data/bccd/Annotations/{name}.xml").read_text().count("<object>") for name in names)
    assert (len(dataset), dataset.classes) == (292, ["Platelets", "RBC", "WBC"])
    assert sum(len(record.boxes) for record in dataset.records) == objects - 2 and "2 boxes are empty" in caplog.text


def test_voc_as_tools_write_it():
    objects = [
        voc_object("cat", (1.5, 2, 10.25, 12), "<difficult/><part><name>paw</name></part>"),
        voc_object(" dog ", (3, 3, 99, 9), "<difficult>1</difficult>"),
        voc_object("cat", (5, 5, 5, 9)),
    ]
    write_voc("a", objects)
    write_voc("none", [])
    (_, target), (_, empty) = VOC("voc", "train")
    assert (target["boxes"].tolist(), target["labels"].tolist()) == ([[1.5, 2, 10.25, 12]], [1])
    assert (target["ignored_boxes"].tolist(), target["ignored_labels"].tolist()) == ([[3, 3, 40, 9]], [2])
    assert empty["boxes"].shape == (0, 4)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("frame", ["stored", "upright"])
def test_boxes_follow_a_turned_and_flipped_photo(orientation, frame):
    def marked(image):
        rows, columns = torch.nonzero(image[0] > 0.5).T
        return [int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1]

    pixels, exif = np.zeros((30, 40, 3), np.uint8), Image.Exif()
    pixels[4:10, 6:20], exif[0x0112] = 255, orientation
    write_voc("a", [voc_object("x", (6, 4, 20, 10))], Image.fromarray(pixels), exif=exif)
    if frame == "upright":
        image = VOC("voc", "train")[0][0]
        write_voc("a", [voc_object("x", marked(image))], Image.fromarray(pixels), image.shape[:0:-1], exif=exif)
    # The stated size shows the frame of a quarter turn, and of nothing else.
    dataset = VOC("voc", "train", flip=True, box_frame="auto" if orientation > 4 or frame == "upright" else "stored")
    torch.manual_seed(0)
    seen = [(marked(image), target["boxes"][0].tolist()) for image, target in (dataset[0] for _ in range(6))]
    assert all(found == expected for expected, found in seen) and len({tuple(box) for box, _ in seen}) == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>', "entities"),
        ("<annotation><object>", "not valid XML"),
        (f"<annotation>{voc_object('x', ('1,5', 1, 4, 4))}</annotation>", "object 1: <xmin>: '1,5' is not a number"),
        ("<annotation>" + " " * 11 * 2**20 + "</annotation>", "limit for a VOC annotation is 10 MiB"),
    ],
    ids=["entities", "cut", "comma", "huge"],
)
def test_bad_xml_is_refused_by_its_path(text, words):
    write_voc("a", [])
    Path("voc/Annotations/a.xml").write_text(text)
    with pytest.raises(ConfigError, match=rf"a\.xml.*{words}"):
        VOC("voc", "train")


def test_coco_with_gaps_crowds_and_an_empty_image():
    Image.new("RGB", (40, 30)).save("a.png")
    content = {
        "categories": [{"id": 90, "name": "zebra"}, {"id": 7, "name": "ant"}],
        "images": [{"id": 5, "file_name": "a.png"}, {"id": "6", "file_name": "a.png", "width": 40, "height": 30}],
        "annotations": [
            {"image_id": 5, "category_id": 90, "bbox": [1.5, 2, 3, 4]},
            {"image_id": 5, "category_id": 7, "bbox": [0, 0, 9, 9], "iscrowd": 1},
            {"image_id": 5, "category_id": 7, "bbox": [1, 1, 0, 5], "iscrowd": None},
        ],
    }
    Path("a.json").write_text(json.dumps(content))
    dataset = COCO(".", ".", "a.json")
    (_, target), (_, empty) = dataset
    assert dataset.classes == ["ant", "zebra"] and len(empty["boxes"]) == 0
    assert [target[key].tolist() for key in ("boxes", "labels", "ignored_crowd")] == [[[1.5, 2, 4.5, 6]], [2], [True]]
    assert COCO(".", ".", "a.json", classes=["zebra", "cow", "ant"])[0][1]["labels"].tolist() == [1]
    content["annotations"][1]["category_id"] = 8
    Path("a.json").write_text(json.dumps(content))
    with pytest.raises(ConfigError, match=r"annotations\[1\].*category_id 8"):
        COCO(".", ".", "a.json")


@pytest.mark.parametrize("name", [None, " "])
def test_a_coco_category_needs_a_name(name):
    Path("a.json").write_text(json.dumps({"categories": [{"id": 3, "name": name}], "images": [], "annotations": []}))
    with pytest.raises(ConfigError, match="category 3 has no name"):
        COCO(".", ".", "a.json")

"""Annotation tools' exports, laid out as the tools write them. Image n is n + 40 pixels wide, and has one box."""

import json
import shutil
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from PIL import Image

from runner.assembly.instantiate import build
from runner.data.detection.labelme import Labelme
from runner.data.detection.yolo import YOLO
from runner.errors import ConfigError
from tests.support.boxes import voc_object
from tests.support.runs import ROOT, record

BOX = [10, 8, 30, 24]
ALL, TRAIN, VAL, TEST = range(10), range(6), range(6, 9), range(9, 10)
SETS = {"train": TRAIN, "valid": VAL, "test": TEST}
TINY = ["task=detection", "model=faster_rcnn", "model.name=resnet18", "model.stages=1", "model.pretrained=false"]
TINY += ["model.fpn=false", "model.anchor_sizes=[16]", "model.min_size=32", "model.max_size=40", "loader.batch_size=2"]
TINY += ["trainer.max_steps=1", "++model.box_batch_size_per_image=4", "++model.rpn_post_nms_top_n_test=2"]


def put(path, content="", **options):
    path = Path("x", path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, int):
        Image.new("RGB", (40 + content, 32)).save(path, **options)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def coco(file, folder, numbers, prefix="", bbox=(10, 8, 20, 16)):
    for n in numbers:
        put(f"{folder}/{n}.png", n)
    images = [{"id": n, "file_name": f"{prefix}{n}.png"} for n in numbers]
    boxes = [{"image_id": n, "category_id": 1, "bbox": bbox} for n in numbers]
    put(file, {"images": images, "annotations": boxes, "categories": [{"id": 0, "name": "-"}, {"id": 1, "name": "a"}]})


def each(text, suffix):
    def write(labels, folder, numbers):
        for n in numbers:
            put(f"{folder}/{n}.png", n)
            put(f"{labels}/{n}.{suffix}", text(n))

    return write


voc = each(lambda n: f"<annotation>{voc_object('a', BOX)}</annotation>", "xml")
yolo = each(lambda n: f"0 {20 / (40 + n)} 0.5 {20 / (40 + n)} 0.5\n", "txt")
labelme = each(
    lambda n: {"imagePath": f"..\\{n}.png", "shapes": [{"label": "a", "points": [BOX[2:], BOX[:2]]}]}, "json"
)


def lines(form):
    return "\n".join(form.format(n) for n in ALL)


ROBOFLOW = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [a]"
WITHOUT_SPLIT = {
    "coco label studio": lambda: coco("result.json", "images", ALL, "..\\..\\media\\upload\\2\\"),
    "coco labelme": lambda: (coco("annotations.json", "JPEGImages", ALL, "JPEGImages/"), put("Visualization/0.png", 1)),
    "coco cvat": lambda: coco("annotations/instances_default.json", "images/default", ALL),
    "voc label studio": lambda: voc("Annotations", "images", ALL),
    "voc labelme": lambda: (voc("Annotations", "JPEGImages", ALL), put("AnnotationsVisualization/0.png", 1)),
    "voc cvat": lambda: (voc("Annotations", "JPEGImages", ALL), put("ImageSets/Main/default.txt", lines("{}"))),
    "yolo label studio": lambda: (yolo("labels", "images", ALL), put("classes.txt", "a\n")),
    "yolo cvat": lambda: (
        yolo("obj_train_data", "obj_train_data", ALL),
        put("obj.names", "a"),
        put("obj.data", "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/"),
        put("train.txt", lines("data/obj_train_data/{}.png")),
    ),
    "yolo cvat ultralytics": lambda: (
        yolo("labels/train", "images/train", ALL),
        put("data.yaml", "path: .\ntrain: train.txt\nnames:\n  0: a"),
        put("train.txt", lines("data/images/train/{}.png")),
    ),
    "yolo roboflow, train only": lambda: (yolo("train/labels", "train/images", ALL), put("data.yaml", ROBOFLOW)),
    "yolo windows": lambda: (yolo("Labels", "Images", ALL), put("my.yaml", "train: .\\images\nnames: [a]")),
    "labelme beside": lambda: labelme(".", ".", ALL),
    "labelme apart": lambda: labelme("json", "photos", ALL),
}
WITH_SPLIT = {
    "coco roboflow": lambda s, n: coco(f"{s}/_annotations.coco.json", s, n),
    "coco cvat": lambda s, n: coco(f"annotations/instances_{s.title()}.json", f"images/{s.title()}", n),
    "voc roboflow": lambda s, n: voc(s, s, n),
    "yolo roboflow": lambda s, n: (yolo(f"{s}/labels", f"{s}/images", n), put("data.yaml", ROBOFLOW)),
    "yolo darknet": lambda s, n: (yolo(s, s, n), put(f"{s}/_darknet.labels", "a")),
    "yolo images first": lambda s, n: (yolo(f"labels/{s}", f"images/{s}", n), put("classes.txt", "a")),
    "labelme folders": lambda s, n: labelme(s, s, n),
}


def read(name, seed=0, **keys):
    option = OmegaConf.merge(OmegaConf.load(ROOT / f"conf/data/{name.split()[0]}.yaml"), {"root": "x", **keys})
    data = OmegaConf.to_object(OmegaConf.create({"seed": seed, "data": option}))["data"]
    train = build("data.train", data["train"], {})
    return train, build("data.val", data["val"], train.facts())


def numbers(dataset):
    for entry in dataset.records:
        assert entry.boxes.tolist() == [pytest.approx(BOX)] and dataset.classes[entry.labels[0] - 1] == "a"
        assert entry.size[0] == 40 + int(entry.image.stem)
    return sorted(entry.size[0] - 40 for entry in dataset.records)


@pytest.mark.parametrize("name", WITHOUT_SPLIT)
def test_the_seed_splits_an_export_that_has_no_split(name):
    WITHOUT_SPLIT[name]()
    train, val = read(name)
    assert len(val) == 2 and sorted(numbers(train) + numbers(val)) == list(ALL)
    assert numbers(read(name, seed=1)[1]) != numbers(val) and len(read(name, val_share=0.5)[1]) == 5
    ours, theirs = train.content_digests(), val.content_digests()
    assert ours.source == theirs.source and ours.items != theirs.items and ours.is_cut and theirs.is_cut


@pytest.mark.parametrize("name", WITH_SPLIT)
def test_an_export_keeps_its_own_split(name):
    for side, chosen in SETS.items():
        WITH_SPLIT[name](side, chosen)
    train, val = read(name)
    assert (numbers(train), numbers(val), val.content_digests().is_cut) == (list(TRAIN), list(VAL), False)


def test_one_file_for_both_sides_is_warned_of_or_cut_and_placeholders_are_named(caplog):
    coco("r.json", "images", ALL)
    keys = {"train_annotations": "r.json", "val_annotations": "./r.json"}
    assert list(map(len, read("coco", **keys))) == [10, 10] and "both training and validation" in caplog.text
    assert list(map(len, read("coco", val_share=0.3, **keys))) == [7, 3] and "no box to train on: '-'" in caplog.text


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("coco", lambda: (coco("r.json", "images/p", ALL), put("images/q/0.png", 0)), "could be .*p/0.png or .*q/0"),
        ("coco", lambda: coco("r.json", ".", ALL, bbox=(0.5, 0.5, 0.8, 0.2)), r"every box is in 0\.\.1"),
        ("coco", lambda: (coco("a.json", ".", ALL), coco("b.json", ".", ALL)), "data.train_annotations"),
        ("voc", lambda: (voc(".", ".", ALL), put("0.jpg", 0)), "could be .*0.jpg or .*0.png"),
        ("yolo", lambda: (yolo(".", ".", ALL), put("0.jpg", 0), put("obj.names", "a")), "could be .*0.jpg or"),
        ("yolo", lambda: (put("0.png", 0), put("0.txt", "0 9 9 4 4"), put("obj.names", "a")), "line 1: .*Divide"),
        ("yolo", lambda: (put("0.png", 0), put("0.txt", "1 .5 .5 .1 .1"), put("obj.names", "a")), "0 to 0, and 1"),
        ("yolo", lambda: (put("0.png", 0), put("obj.names", "a")), "has a label file"),
        ("yolo", lambda: (yolo(".", ".", ALL), put("classes.txt")), "classes.txt is empty"),
    ],
)
def test_what_is_in_doubt_is_refused(name, write, words):
    write()
    with pytest.raises(ConfigError, match=words):
        read(name)


def test_a_label_file_without_its_image_is_named(caplog):
    WITHOUT_SPLIT["yolo label studio"]()
    Path("x/images/3.png").unlink()
    assert len(YOLO("x", "all")) == 9 and "labels/3.txt" in caplog.text


def test_altered_copies_stay_on_one_side():
    for name in (f"{n}_jpg.rf.{copy}" for n in range(5) for copy in "abc"):
        put(f"{name}.png", 0)
        put(f"{name}.txt", "0 .5 .5 .5 .5")
    put("classes.txt", "a")
    val = read("yolo")[1]
    assert len(val) == 3 and len({entry.image.name[0] for entry in val.records}) == 1


def test_yolo_polygons_backgrounds_and_turned_photos(caplog):
    exif = Image.Exif()
    exif[0x0112] = 6
    put("data.yaml", "names: [no, 01]")
    put("a.png", 0, exif=exif)
    put("a.txt", "1 0.25 0 0.5 0.25 0.25 0.5")
    put("b.png", 0)
    put("b.txt")
    put("c.png", 0)
    dataset = YOLO("x", "all")
    assert [entry.boxes.tolist() for entry in dataset.records] == [[[8, 0, 16, 20]], [], []]
    assert dataset.classes == ["no", "01"] and "1 images have no label file" in caplog.text
    assert YOLO("x", "all", box_frame="stored").records[0].boxes.tolist() == [[16, 10, 32, 20]]


def test_labelme_shapes_become_the_boxes_around_them():
    shapes = [
        {"label": "a", "shape_type": "circle", "points": [[10, 10], [13, 14]]},
        {"label": "b", "shape_type": "rectangle", "points": [[4, 4], [2, 2]], "group_id": 0},
        {"label": "b", "shape_type": "polygon", "points": [[9, 9], [20, 9], [9, 12]], "group_id": 0},
        {"label": "c", "shape_type": "point", "points": [[1, 1]]},
    ]
    put("a.png", 0)
    put("a.json", {"imagePath": "renamed.png", "shapes": shapes})
    assert Labelme("x", "all").records[0].boxes.tolist() == [[5, 5, 15, 15], [2, 2, 20, 12]]


@pytest.mark.parametrize("name", ["coco roboflow", "voc roboflow", "yolo roboflow"])
def test_eval_keeps_the_cut_of_its_own_data_and_scores_other_data_whole(name, train, cli):
    def samples(*arguments):
        return cli("eval", run, *arguments).json()["samples"]

    WITH_SPLIT[name]("train", TRAIN)
    run = train(f"data={name.split()[0]}", "data.root=x", "+data.val_share=0.3", base=TINY)
    cli("eval", run, "--split", "test", code=2)
    shutil.copytree("x", "copy")
    assert samples("--data", "copy") == 2
    WITH_SPLIT[name]("test", TEST)
    assert (samples(), samples("--split", "test")) == (2, 1)
    WITH_SPLIT[name]("train", range(7))
    assert samples("--data", "x") == 7
    WITH_SPLIT[name]("valid", range(7, 10))
    assert samples("--data", "x") == 3


def test_folds_take_all_of_an_export(train, cli):
    WITHOUT_SPLIT["coco label studio"]()
    run = train("data=coco", "data.root=x", "data.folds=2", "data.fold=0", base=TINY)
    shutil.copytree("x", "copy")
    assert record(run)["facts"]["train_samples"] == cli("eval", run, "--data", "copy").json()["samples"] == 5

"""Annotations with values that no tool should write are refused by name, within bounded memory."""

import json
import resource
from multiprocessing import get_context
from pathlib import Path

import pytest
from PIL import Image

from runner.data.detection.coco import COCO
from runner.data.detection.labelme import Labelme
from runner.data.detection.voc import VOC
from runner.data.detection.yolo import YOLO

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
LONG = "x" * 300


def put(name, content):
    Path("x", name).parent.mkdir(parents=True, exist_ok=True)
    Path("x", name).write_text(content if isinstance(content, str) else json.dumps(content))
    Path("x/images").mkdir(exist_ok=True)
    Image.new("RGB", (40, 32)).save("x/images/a.png")


def outcome(make):
    """The number of images, or the error, from a process that may grow by 256 MiB."""
    context = get_context("fork")
    here, there = context.Pipe()

    def work():
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**28
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            there.send(len(make()))
        except Exception as error:
            there.send(f"{type(error).__name__}: {error}")

    child = context.Process(target=work)
    child.start()
    answer = here.recv() if here.poll(60) else "no answer"
    child.kill()
    child.join()
    return answer


def assert_refused(make, name):
    answer = str(outcome(make))
    assert answer.startswith("ConfigError") and name in answer and len(answer) < 1500


def yolo(text):
    put("labels/a.txt", "0 0.5 0.5 0.2 0.2")
    put("data.yaml", f"names: [cat]\ntrain: images\n{text}")
    return lambda: YOLO("x", "all")


@pytest.mark.parametrize(
    "text",
    [
        *(f"{ALIASES}{key}: *a12" for key in ("train", "path", "names")),
        f"s: &s '{'y' * 20000} '\nnames: [{'*s,' * 20000}]",
        f"train: [{'images,' * 1001}]",
        *('path: "a\\0b"', 'train: "\\ud800"', 'train: "\\UFFFFFFFF"', "train: {a: b}", "train: &a [*a]"),
        f"train: {'a/' * 50000}",
    ],
    ids=lambda text: text[-20:],
)
def test_a_description_with_an_impossible_value_is_refused(text):
    assert_refused(yolo(text), "data.yaml")


@pytest.mark.parametrize("text", [ALIASES, f"path: {LONG}", "other: &i images\nval: *i"], ids=len)
def test_harmless_aliases_and_a_path_that_is_not_needed_are_read(text):
    assert outcome(yolo(text)) == 1


def test_a_name_that_is_too_long_for_a_file_is_not_found():
    assert_refused(yolo(f"train: {LONG}"), f'x has no "{LONG}"')
    put("list.txt", "a/" * 50000)
    assert_refused(yolo("train: list.txt"), "list.txt: line 1")
    put("ImageSets/Main/train.txt", LONG)
    assert_refused(lambda: VOC("x", "train"), f"{LONG}.xml does not exist")


@pytest.mark.parametrize(
    ("label", "x", "image"),
    [("cat", 10**400, "a.png"), (["cat"], 9, "a.png"), ({"a": 1}, 9, "a.png"), ("\ud800", 9, "a.png"), ("cat", 9, [])],
    ids=["huge", "list", "map", "surrogate", "path"],
)
def test_json_with_an_impossible_value_is_refused(label, x, image):
    put("b.json", {"shapes": [{"label": label, "points": [[1, 1], [x, 9]]}], "imagePath": image})
    assert_refused(lambda: Labelme("x", "all"), "b.json")
    boxes = [{"image_id": 1, "category_id": 1, "bbox": [1, 1, x, 9]}]
    images, classes = [{"id": 1, "file_name": image}], [{"id": 1, "name": label}]
    put("b.json", {"images": images, "annotations": boxes, "categories": classes})
    assert_refused(lambda: COCO("x", "images", "b.json"), "b.json")

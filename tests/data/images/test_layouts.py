import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile

from runner.data.images.checks import check_images
from runner.data.images.folder import ImageFolder
from runner.data.images.masks import Masks
from runner.errors import ConfigError
from runner.system import progress
from tests.support.runs import record
from tests.support.samples import FOLDER, write_folder

FORMATS = [
    *[(name, {}) for name in ("a.jpg", "a.png", "a.bmp", "a.gif", "a.tif", "a.webp", "a.ppm")],
    ("a.jpg", {"progressive": True}),
    ("a.tif", {"compression": "tiff_lzw"}),
]


def noise(path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype=np.uint8)).save(path, **options)
    return Path(path)


@pytest.mark.parametrize(
    ("first", "second"),
    [("Training", "Testing"), ("seg_train/seg_train", "seg_test/seg_test"), ("training_set", "TEST_SET")],
)
def test_usual_names_are_splits_and_validation_is_cut_from_train(first, second):
    write_folder(f"photos/{first}", 5)
    write_folder(f"photos/{second}", 3)
    sets = [ImageFolder("photos", split) for split in ("train", "val", "test")]
    assert [(side.classes, len(side)) for side in sets] == [(["dark", "light"], size) for size in (8, 2, 6)]
    assert all(file.is_relative_to(f"photos/{first}") for file in sets[1].files)


@pytest.mark.parametrize(
    "folders",
    [("bus", "car", "train"), ("bus", "car", "train", "train/old"), ("invalid", "valid"), ("match", "training")],
)
def test_a_class_may_have_the_name_of_a_split(folders):
    for folder in folders:
        noise(f"photos/{folder}/a.png")
    assert ImageFolder("photos", "train").classes == [name for name in folders if "/" not in name]


@pytest.mark.parametrize("names", [["match", "training"], ["blood_test", "urine_test"], ["day_train", "night_train"]])
def test_classes_with_folders_inside_stay_classes(names):
    for name in names:
        noise(f"photos/{name}/monday/a.png"), noise(f"photos/{name}/friday/a.png")
    assert ImageFolder("photos", "train").classes == names


def test_splits_without_class_folders_are_no_classes():
    noise("photos/train/a.png"), noise("photos/test/a.png")
    with pytest.raises(ConfigError, match=r"data\.labels"):
        ImageFolder("photos", "train")


def test_one_class_is_refused_with_the_folder_that_was_meant(train):
    write_folder("photos/plants")
    train(base=FOLDER, code=2)
    assert "Try data.root=photos/plants" in train.result.err


def test_the_log_and_the_plan_count_each_class(train, cli):
    write_folder("photos/Training", 5)
    write_folder("photos/Testing", 3)
    shutil.rmtree("photos/Testing/dark")
    train(base=FOLDER)
    for line in ("2 classes: dark, light", "train: 8 samples (dark 4, light 4)", "test: 3 samples (dark 0, light 3)"):
        assert line in train.result.out + train.result.err
    assert ["light", "4", "1", "3"] in [line.split() for line in cli("plan", *FOLDER).out.splitlines()]


def test_a_run_that_took_splits_for_classes_is_told_so(train, cli):
    write_folder("photos/Training", 5)
    write_folder("photos/Testing", 3)
    run = train("data.split_folders=false", base=FOLDER)
    assert record(run)["facts"]["classes"] == ["Testing", "Training"]
    stored = run / "run.json"
    stored.write_text(stored.read_text().replace('"split_folders": false', '"split_folders": true'))
    assert "scores mean nothing" in cli("resume", run, "trainer.epochs=4", code=2).err
    cli("resume", run, "trainer.epochs=4", "data.split_folders=false")


@pytest.mark.parametrize(("name", "options"), FORMATS)
def test_a_truncated_image_is_found_and_a_sound_one_is_not_decoded(name, options, monkeypatch):
    path = noise(name, **options)
    data = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
        check_images([path])
    path.write_bytes(data + b"a camera's notes")
    check_images([path])
    for share in (0.3, 0.6, 0.95):
        path.write_bytes(data[: int(len(data) * share)])
        with pytest.raises(ConfigError, match=name):
            check_images([path])


def test_a_slow_check_shows_progress(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_FIRST_SECONDS", 0)
    with caplog.at_level(logging.INFO, progress.log.name):
        check_images([noise("a.png")] * 4)
    assert [line.partition(", about")[0] for line in caplog.messages] == ["Checking images: 1 of 4"]


def test_masks_know_the_same_names():
    for folder, size in (("Training", 3), ("Valid", 2), ("Testing", 1)):
        Path("roads", folder, "masks").mkdir(parents=True)
        for index in range(size):
            noise(f"roads/{folder}/images/{index}.jpg")
            Image.new("L", (48, 48)).save(f"roads/{folder}/masks/{index}.png")
    assert [len(Masks("roads", split, ["a", "b"])) for split in ("train", "val", "test")] == [3, 2, 1]

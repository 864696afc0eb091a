import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import runner
from runner.assembly.data.reader_keys import with_reader_keys
from runner.data.images import reading
from runner.data.images.folder import ImageFolder
from tests.support.runs import record, weights

pytestmark = pytest.mark.usefixtures("workspace")
BASE = ["model=cnn", "model.channels=[4]", "data.root=scans", "data.size=8", "loader.batch_size=4", "logger=none"]
BASE += ["loader.num_workers=0", "trainer.threads=1", "trainer.device=cpu", "trainer.epochs=2"]
LEVELS = np.random.RandomState(0).randint(0, 128, (10, 8, 8)) + np.arange(10)[:, None, None] % 2 * 128
LEVELS[:, 0, :2] = 0, 255


def write(form, suffix="png", root="scans"):
    for index, levels in enumerate(LEVELS):
        Path(root, "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(form(levels)).save(f"{root}/{'ab'[index % 2]}/{index}.{suffix}")


@pytest.mark.parametrize(
    ("form", "suffix", "expected"),
    [
        (lambda x: np.uint16(x * 16), "png", [0, 4080]),
        (lambda x: np.uint16(x + 32000), "tif", [32000, 32255]),
        (lambda x: np.int32(x * 8 - 1000), "tif", [-1000, 1040]),
        (lambda x: np.float32(x * 2), "tif", [0, 510]),
        (lambda x: np.uint16(x * 257), "png", None),
        (np.uint8, "png", None),
    ],
)
def test_deep_images_give_what_their_8_bit_twins_give(form, suffix, expected):
    write(form, suffix)
    write(np.uint8, root="twins")
    deep = ImageFolder("scans", "train", size=8, pixel_range="auto", cache=True)
    assert deep.facts().get("pixel_range") == expected
    assert all(torch.equal(a[0], b[0]) for a, b in zip(deep, ImageFolder("twins", "train", size=8), strict=True))


def test_a_hot_pixel_does_not_set_the_range():
    write(lambda x: np.uint16(np.where(np.arange(4096).reshape(64, 64) == 9, 65535, np.tile(x, (8, 8)))))
    assert ImageFolder("scans", "train", pixel_range="auto").facts()["pixel_range"] == [0, 255]


def test_a_stored_run_reads_as_it_did_and_is_warned(caplog, monkeypatch):
    monkeypatch.setattr(reading, "_said", set())
    write(np.uint16)
    node = {"_target_": "runner.data.images.folder.ImageFolder"}
    assert with_reader_keys({"data": {}}, node) == node
    assert ImageFolder("scans", "train", size=8)[0][0].max() <= 1 / 255 and "nearly black" in caplog.text


def test_validation_predict_and_export_use_the_range_of_training(train, cli):
    write(lambda x: np.uint16(x + 1000))
    run = train("data=image_folder", base=BASE)
    assert "from 1000 to 1255" in (run / "train.log").read_text()
    Path("other/a").mkdir(parents=True)
    Image.fromarray(np.full((8, 8), 1051, np.uint16)).save("other/a/0.png")
    logits = runner.load(run).model(torch.full((1, 3, 8, 8), 51 / 255)).detach()[0]
    row = json.loads(cli("predict", run, "other/a/0.png", "--json").out.splitlines()[0])
    assert row["probability"] == pytest.approx(float(logits.softmax(0).max()), abs=1e-5)
    loss = -float(logits.log_softmax(0)[0])
    assert cli("eval", run, "--data", "other").json()["val/loss"] == pytest.approx(loss, abs=1e-5)
    assert cli("eval", run).json()["val/loss"] == pytest.approx(record(run)["metrics"]["val/loss"])


def test_a_resume_keeps_the_range(train, cli):
    write(lambda x: np.uint16(x + 1000))
    whole, run = (
        train("data=image_folder", base=BASE),
        train("data=image_folder", "trainer.stop_at=2", base=BASE, code=75),
    )
    cli("resume", run)
    assert all(torch.equal(value, weights(whole)[name]) for name, value in weights(run).items())


@pytest.mark.slow
@pytest.mark.parametrize("data", [["data=image_folder"], ["data=masks", "task=segmentation", "model=unet"]])
def test_an_export_states_the_range(train, cli, data):
    for index, levels in enumerate(LEVELS):
        for folder, values in (("images", np.uint16(levels + 1000)), ("masks", np.uint8(levels > 99))):
            Path("scans", folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(f"scans/{folder}/{index}.png")
    run = train(*data, "data.pixel_range=[1000,2000]", base=BASE[len(data) > 1 :])
    cli("export", run, "-o", "out")
    assert json.loads(Path("out/model.json").read_text())["image"][0]["range"] == [1000, 2000]

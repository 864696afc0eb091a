import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from torch.nn import functional as F
from torch.utils.data import default_collate

import runner
from runner.data.images.masks import Masks
from tests.support.runs import assert_close, record, weights

BASE = ["task=segmentation", "model=unet", "model.channels=[8,8]", "data=masks", "data.root=set", "data.size=16"]
BASE += ["loader.batch_size=4", "loader.num_workers=0", "trainer.threads=1", "trainer.device=cpu", "logger=none"]


@pytest.fixture(autouse=True)
def files(workspace):
    """A class is a colour, and what is ignored is black. Every other mask has a palette."""
    random = np.random.RandomState(0)
    for folder in ("images", "masks"):
        Path("set", folder).mkdir(parents=True)
    for index in range(15):
        values = random.choice([0, 1, 2, 255], (2, 3)).repeat(16, 0).repeat(16, 1).astype(np.uint8)
        Image.fromarray((values[..., None] == range(3)).astype(np.uint8) * 255).save(f"set/images/{index}.bmp")
        mask = Image.fromarray(values)
        if index % 2:
            mask.putpalette(random.bytes(768))
        mask.save(f"set/masks/{index}.png")


def test_images_and_masks_are_flipped_and_cropped_together():
    dataset = Masks("set", "all", size=24, flip=True, min_crop_side=0.5)
    images, masks = default_collate([dataset[index % 15] for index in range(45)])
    clear = images.amax(1) > 0.9
    assert clear.float().mean() > 0.5 and torch.equal(images.argmax(1)[clear], masks[clear])
    assert (masks[images.amax(1) < 0.1] == -100).all() and masks.unique().tolist() == [-100, 0, 1, 2]
    assert not torch.equal(masks[:15], masks[15:30])


def test_miou_is_scikit_learns_without_the_ignored_pixels(train, cli):
    own = "+metrics.j={_target_:torchmetrics.JaccardIndex,task:multiclass,num_classes:auto}"
    run = train("trainer.epochs=15", "optimizer=adam", "optimizer.lr=0.03", own, base=BASE)
    images, masks = default_collate(list(Masks("set", "val", size=16)))
    logits, found = runner.load(run).model(images).detach(), record(run)["metrics"]
    expected = jaccard_score(masks[masks >= 0], logits.argmax(1)[masks >= 0], average="macro")
    assert [found["val/miou"], found["val/j"]] == pytest.approx([expected] * 2) and expected > 0.8
    assert found["val/loss"] == pytest.approx(float(F.cross_entropy(logits, masks)), abs=1e-5)
    rows = map(json.loads, cli("predict", run, "set/images/0.bmp", "--json").out.splitlines())
    assert sum(row["share"] for row in rows) == pytest.approx(1)
    Path("set").rename("other")
    for folder in ("images", "masks"):
        next(Path("other", folder).glob("0.*")).unlink()
    assert cli("eval", run, "--data", "other").json()["samples"] == 14


def test_the_loss_is_over_the_pixels_of_the_whole_batch(train):
    options = ["trainer.epochs=1", "task.class_weights=balanced"]
    assert_close(weights(train(*options, "trainer.accumulate=3", base=BASE)), weights(train(*options, base=BASE)))


def test_black_and_white_masks_need_their_values(train):
    for path in Path("set/masks").iterdir():
        Image.fromarray((np.asarray(Image.open(path)) == 1).astype(np.uint8) * 255).save(path)
    train(base=BASE, code=2)
    assert "data.values=[0,255]" in train.result.err
    dataset = Masks("set", "all", values=[0, 255])
    assert default_collate(list(dataset))[1].unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (None, "no file of the same name"),
        (("RGB", (48, 32), "red"), "which is none of the"),
        (("L", (8, 8)), "has the size"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(train, mask, words):
    Image.new(*mask).save("set/masks/3.png") if mask else Path("set/masks/3.png").unlink()
    train("data.values=[0,1,2]", base=BASE, code=2)
    assert words in train.result.err and "/3." in train.result.err

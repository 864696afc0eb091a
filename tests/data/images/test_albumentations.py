from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from runner.data.images.pipeline import Pipeline
from runner.errors import ConfigError
from tests.support.runs import assert_same_run, callback
from tests.support.samples import FOLDER, write_folder

A = pytest.importorskip("albumentations")
v2 = pytest.importorskip("torchvision.transforms.v2")
ROTATE, NOISE, HOLES = (f"{{_target_:albumentations.{name}}}" for name in ("Rotate", "GaussNoise", "CoarseDropout"))
ONE_OF = f"{{_target_:albumentations.OneOf,p:1,transforms:[{NOISE},{HOLES}]}}"
COMPOSE = f"data.transforms.all={{_target_:albumentations.Compose,transforms:[{ROTATE},{ONE_OF}]}}"


def test_a_compose_repeats_and_resumes_exactly_with_any_workers(train, cli):
    write_folder("photos")
    whole = train(COMPOSE, base=FOLDER)
    assert "same seeds" not in train.result.out + train.result.err
    run = train(COMPOSE, callback("Trip", at=5), "loader.num_workers=2", base=FOLDER, code=143)
    cli("resume", run, "loader.num_workers=0")
    assert_same_run(run, whole)
    assert Path(train(base=FOLDER), "model.safetensors").read_bytes() != Path(run, "model.safetensors").read_bytes()


def test_a_transform_with_a_new_generator_for_each_image_is_named(train):
    write_folder("photos")
    here = "tests.support.generators.unseeded"
    train(f"data.transforms.own={{_target_:{here},_partial_:true}}", base=FOLDER)
    assert "a new unseeded generator" in train.result.out + train.result.err


def test_it_gives_the_pixels_of_torchvision_in_any_mixture():
    Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path := Path("a.png"))
    flip, expected = A.HorizontalFlip(p=1), Pipeline(8, [v2.RandomHorizontalFlip(1)])(path)
    for transforms in (
        [flip],
        [A.Compose([flip, A.ToFloat()])],
        [A.Compose([flip, A.ToTensorV2()])],
        [v2.ToImage(), flip],
    ):
        torch.testing.assert_close(Pipeline(8, transforms)(path), expected)


def test_normalize_and_boxes_are_refused():
    with pytest.raises(ConfigError, match="Normalize"):
        Pipeline(8, [A.Compose([A.OneOf([A.Normalize()])])])
    with pytest.raises(ConfigError, match="bbox_params"):
        Pipeline(8, [A.Compose([A.HorizontalFlip()], bbox_params=A.BboxParams("coco"))])


@pytest.mark.parametrize("data", ["masks", "voc"])
def test_masks_and_boxes_refuse_transforms(cli, data):
    assert "data.transforms" in cli("plan", f"data={data}", "data.root=.", COMPOSE, code=2).err

import csv
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from runner.data.images.folder import ImageFolder
from runner.data.images.reading import read_image
from runner.errors import ConfigError
from runner.models.zoo import timm_model, torchvision_model
from tests.support.runs import assert_same_run, callback, record, shared, weights


def paint(path, colour, size=(20, 16)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(zlib.crc32(str(path).encode())).integers(40, size=(size[1], size[0], 3))
    Image.fromarray((np.array(colour) + noise).astype(np.uint8)).save(path)


@pytest.fixture
def colours():
    for index in range(10):
        paint(f"photos/red/{index}.png", (200, 0, 0))
        paint(f"photos/blue/{index}.JPG", (0, 0, 200), (16, 30))
    return ["data=image_folder", "data.root=photos", "loader.batch_size=4"]


def test_all_exif_orientations_come_out_upright():
    first, *others = (
        np.array(read_image(path).resize((60, 40)), float) for path in sorted(shared("data/exif").glob("*.jpg"))
    )
    assert len(others) == 7 and all(np.abs(other - first).mean() < 2 for other in others)


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (4, 4), 90), (90, 90, 90)),
        ("palette.gif", Image.new("RGB", (4, 4), (255, 0, 0)).convert("P"), (255, 0, 0)),
        ("cmyk.jpg", Image.new("CMYK", (4, 4), (255, 0, 0, 0)), (0, 255, 255)),
        ("alpha.png", Image.new("RGBA", (4, 4), (0, 0, 0, 128)), (127, 127, 127)),
        ("deep.png", Image.new("I;16", (4, 4), 257 * 100), (100, 100, 100)),
        ("deep.tif", Image.new("I;16B", (4, 4), 257 * 100), (100, 100, 100)),
    ],
)
def test_every_mode_becomes_the_right_rgb(name, image, colour):
    image.save(name)
    assert read_image(Path(name)).getpixel((1, 1)) == pytest.approx(colour, abs=1)


def test_classes_come_from_training_and_litter_is_ignored():
    for path in (
        "train/ant/a.PNG",
        "train/café/é.png",
        "train/zebra/deep/z.png",
        "train/.cache/x.png",
        "val/zebra/z.png",
    ):
        paint(f"root/{path}", (0, 0, 0))
    paint(unicodedata.normalize("NFD", "root/val/café/c.png"), (0, 0, 0))
    for litter in ("Thumbs.db", "._a.png", ".DS_Store"):
        Path("root/train/ant", litter).write_text("x")
    train = ImageFolder("root", "train")
    assert (train.classes, train.targets) == (["ant", "café", "zebra"], [0, 1, 2])
    assert ImageFolder("root", "val", train.classes).targets == [1, 2]
    with pytest.raises(ConfigError, match='no class "zebra"'):
        ImageFolder("root", "val", ["café"])


@pytest.mark.usefixtures("colours")
def test_the_seed_splits_each_class():
    train, val, other = (
        ImageFolder("photos", split, seed=seed) for split, seed in (("train", 0), ("val", 0), ("val", 1))
    )
    assert len(set(train.files + val.files)) == 20 and val.targets == [0, 0, 1, 1] and val.files != other.files


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    Image.new("L", (1, 1)).save("huge.png")
    data = Path("huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    Path("huge.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(ConfigError, match="100,000,000 pixels"):
        read_image(Path("huge.png"))


def test_an_unreadable_image_is_named_before_training_or_from_a_worker(train, colours):
    Path("photos/red/3.png").write_text("no image")
    train(*colours, "model=cnn", code=2)
    assert "photos/red/3.png" in train.result.err
    train(
        *colours,
        "model=cnn",
        "data.verify=false",
        "loader.num_workers=1",
        "data.val=null",
        "data.val_share=0",
        "data.size=8",
        code=1,
    )
    assert "photos/red/3.png" in train.result.err and "Traceback" not in train.result.err


def test_a_folder_trains_resumes_exactly_and_predicts_names(train, cli, colours):
    jitter = "data.transforms.jitter={_target_:torchvision.transforms.v2.ColorJitter,brightness:0.3}"
    config = [*colours, "model=cnn", "data.size=8", "data.min_crop_area=0.5", jitter, "optimizer=adam"]
    run = train(*config, callback("Trip", at=5), code=143)
    cli("resume", run)
    assert_same_run(run, train(*config))
    paint("new/=one.png", (190, 0, 0))
    paint("new/two.jpg", (0, 0, 190))
    found = csv.DictReader(cli("predict", run, "new").out.splitlines())
    assert [(Path(row["input"]).name, row["class"]) for row in found] == [("=one.png", "red"), ("two.jpg", "blue")]


def test_finetune_keeps_timms_weights_until_the_thaw(train, colours):
    import timm

    run = train("experiment=finetune", *colours[1:], "data.size=32", "trainer.max_steps=2", base=["logger=none"])
    pretrained, found = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict(), weights(run)
    assert [name for name in pretrained if not torch.equal(found[name], pretrained[name])] == ["fc.weight", "fc.bias"]
    assert found["fc.weight"].shape == (2, 512) and [stage[0] for stage in record(run)["stages"]] == [0]


def test_images_are_prepared_as_timm_prepares_them():
    import timm

    paint("root/train/a/a.png", (90, 120, 30), (300, 260))
    paint("root/val/a/a.png", (90, 120, 30), (300, 260))
    model, dataset = timm_model("resnet18.a1_in1k", 2, pretrained=False), ImageFolder("root", "val")
    dataset.use_preprocessing(model.preprocessing)
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    torch.testing.assert_close(dataset[0][0], theirs(Image.open("root/val/a/a.png")))


def test_torchvision_weights_are_loaded_under_a_new_head(monkeypatch):
    from torchvision import models

    monkeypatch.setenv("TORCH_HOME", "hub")
    trained = models.squeezenet1_1().state_dict()
    Path("hub/hub/checkpoints").mkdir(parents=True)
    torch.save(trained, Path("hub/hub/checkpoints", Path(models.SqueezeNet1_1_Weights.DEFAULT.url).name))
    model = torchvision_model("squeezenet1_1", 3)
    assert torch.equal(model.features[0].weight, trained["features.0.weight"]) and model(
        torch.zeros(1, 3, 64, 64)
    ).shape == (1, 3)
    assert (model.preprocessing.size, model.preprocessing.mean) == (224, (0.485, 0.456, 0.406))

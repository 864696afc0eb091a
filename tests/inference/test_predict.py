import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import runner
from runner.data.images.folder import ImageFolder
from runner.data.images.preprocessing import Preprocessing
from runner.inference.load import Stored
from runner.inference.masks import Masks
from runner.inference.predict import predict
from runner.tasks.classification import Classification
from tests.support.doc_files import roads
from tests.support.parts import blobs
from tests.support.samples import FOLDER, QUICK, TABLE, write_folder, write_table

MASKS = [*QUICK, "data=masks", "task=segmentation", "model=unet", "model.channels=[4,8]"]
MASKS += ["data.root=roads", "data.size=16", "optimizer=adamw", "optimizer.lr=0.03"]


class Pretrained(torch.nn.Sequential):
    preprocessing = Preprocessing(224, 0.8, "bicubic", (0.4, 0.5, 0.6), (0.2, 0.3, 0.4))

    def __init__(self):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(48, 2))


def rows_of(result):
    return [json.loads(line) for line in result.out.splitlines()]


def save_turned(image, path):
    """Stored on its side, with the EXIF tag that turns it upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(path, exif=exif)


def test_preprocess_gives_validations_input_for_paths_and_pil_images(train):
    write_folder("photos")
    noise = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)
    save_turned(Image.fromarray(noise), "photos/dark/turned.jpg")
    Image.fromarray(noise).convert("CMYK").save("photos/dark/print.tif")
    Image.fromarray(noise[..., :2]).save("photos/dark/clear.png")
    result = runner.load(train("~model", f"+model._target_={__name__}.Pretrained", base=FOLDER))
    assert (result.model.preprocessing.size, Pretrained.preprocessing.size) == (4, 224)
    val = ImageFolder("photos", "all", size=4, reduce_jpegs=True)
    val.use_preprocessing(Pretrained.preprocessing)
    paths = [val.origin(index)["input"] for index in range(len(val))]
    for index, path in enumerate(paths):
        with Image.open(path) as image:
            assert torch.equal(result.preprocess(path), val[index][0])
            assert torch.equal(result.preprocess(image), val[index][0])
    with Image.open(paths[0]) as image:
        assert result.predict(image) == [result.predict(paths[0])[0] | {"input": 0}]


def test_masks_have_their_images_upright_sizes_and_harm_no_file(train, cli):
    roads()
    run, image = train(base=MASKS), Image.open("roads/images/3.jpg").resize((50, 20))
    Path("new/deep").mkdir(parents=True)
    save_turned(image, "new/a.jpg")
    image.save("new/a.png")
    image.save("new/deep/a.png")
    cli("predict", run, "new", "--masks=out")
    rows = rows_of(cli("predict", run, "new", "--masks=out", "--json"))  # Its own masks may be replaced.
    masks = {row["input"]: Path(row["mask"]) for row in rows}
    assert [str(path.relative_to(Path.cwd())) for path in masks.values()] == [
        *("out/a.jpg.png", "out/a.png.png", "out/deep/a.png")
    ]
    result = runner.load(run)
    for path, mask in masks.items():
        expected = F.interpolate(result.model(result.preprocess(path)[None]), (20, 50), mode="bilinear").argmax(1)[0]
        assert expected.unique().tolist() == [0, 1]
        np.testing.assert_array_equal(np.asarray(Image.open(mask)), expected)
    np.testing.assert_array_equal(result.predict_masks(image)[0], expected)
    for given, folder, words in (
        ("new/a.png", "new", "one of the inputs"),
        ("new", "new/masks", "among the inputs"),
        ("roads/images", "roads/masks", "not a mask that predict wrote"),
    ):
        assert words in cli("predict", run, given, f"--masks={folder}", code=2).err
    assert "--probabilities is for" in cli("predict", run, "new", "--probabilities", code=2).err


def test_several_runs_give_the_mean_of_their_masks_probabilities(train):
    roads()
    runs, images = [train(f"seed={seed}", "trainer.epochs=1", base=MASKS) for seed in (0, 1)], torch.rand(5, 3, 16, 16)
    predict([Stored(str(run)) for run in runs], images, masks=(masks := Masks()))
    expected = sum(runner.load(run).model(images).softmax(1) for run in runs).argmax(1)
    np.testing.assert_array_equal(np.stack(masks.arrays), expected)


def test_several_runs_give_the_mean_of_their_probabilities(train):
    runs, images = [train(f"seed={seed}") for seed in range(3)], blobs(30)[0]
    expected = sum(runner.load(run).model(images).softmax(1) for run in runs) / 3
    rows = predict([Stored(str(run)) for run in runs], images, probabilities=True)
    torch.testing.assert_close(torch.tensor([[row[f"p_{n}"] for n in range(3)] for row in rows]), expected)
    assert [row["class"] for row in rows] == expected.argmax(1).tolist()


class Own(Classification):
    def predict(self, model, inputs):
        return [{"answer": "yes"}] * len(inputs)


def test_a_tasks_own_predictions_have_no_mean(train):
    runs = [Stored(str(train("trainer.max_steps=1", f"task._target_={__name__}.Own")))] * 2
    with pytest.raises(runner.ConfigError, match="own predict method returns, of which runner cannot take a mean"):
        predict(runs, blobs(2)[0])


@pytest.mark.slow
def test_a_sweep_predicts_the_mean_of_its_best_settings_folds(spawn, cli):
    write_table("rows.csv", rows=40, scale=100)
    grid = ["data.folds=2", "data.fold=0,1", "optimizer.lr=1e-9,0.01"]
    spawn("-m", *TABLE[:-1], "model=mlp", *grid, "hydra.sweep.dir=sweep").wait(0)
    each = [[row["value"] for row in runner.load(f"sweep/{job}").predict("rows.csv")] for job in (1, 3)]
    result = cli("predict", "sweep", "rows.csv", "--json")
    assert [row["value"] for row in rows_of(result)] == pytest.approx(np.mean(each, 0))
    assert "the mean of sweep/1, sweep/3" in result.err


def test_a_folder_given_from_python_says_how_to_prepare_images():
    write_folder("photos")
    sets = {split: ImageFolder("photos", split, size=4) for split in ("train", "val")}
    result = runner.train(*QUICK, "trainer.max_steps=1", model=Pretrained(), directory="run", **sets)
    (val := sets["val"]).use_preprocessing(Pretrained.preprocessing)
    assert torch.equal(result.preprocess(val.files[0]), val[0][0])
    assert result.predict(val.files[0])[0]["class"] in ("dark", "light")

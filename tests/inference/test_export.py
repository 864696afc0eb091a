"""Everything that uses an export here has only its files, PIL, NumPy and onnxruntime."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

from runner.data.images.pipeline import Pipeline
from runner.inference.exporter import Exporter
from runner.models.zoo import timm_model
from tests.support.runs import record, weights

QUICK = ["logger=none", "trainer.max_steps=2", "trainer.threads=1", "trainer.device=cpu", "loader.num_workers=0"]


def prepared(path, steps):
    x = Image.open(path)
    for step in steps:
        op, size = step["op"], step.get("size")
        if op == "read":
            x = ImageOps.exif_transpose(x).convert("RGBA")
            x = Image.alpha_composite(Image.new("RGBA", x.size, tuple(step["background"])), x).convert(step["mode"])
        elif op == "grey":
            x = x.convert("L")
        elif op.startswith("resize"):
            to = step.get("width"), step.get("height")
            if op == "resize_shorter":
                to = [int(size * side / min(x.size)) for side in x.size]
            if op == "resize_longer":
                to = [max(1, round(side / (max(x.size) / size))) for side in x.size]
            x = x.resize(to, Image.Resampling[step["interpolation"].upper()])
        elif op == "pad":
            canvas = Image.new("RGB", [max(size, side) for side in x.size], tuple(step["fill"]))
            canvas.paste(x, ((canvas.width - x.width) // 2, (canvas.height - x.height) // 2))
            x = canvas
        elif op == "center_crop":
            left, top = (round((side - size) / 2) for side in x.size)
            x = x.crop((left, top, left + size, top + size))
        elif op == "scale":
            x = np.atleast_3d(np.asarray(x)) / step["divisor"]
        else:
            assert op == "normalize"
            x = (x - step["mean"]) / step["std"]
    return x.transpose(2, 0, 1)


def exported(cli, run, *flags):
    cli("export", run, "--onnx", *flags)
    about = json.loads((run / "export/model.json").read_text())
    session = onnxruntime.InferenceSession(run / "export/model.onnx")
    (name,), (entry,) = about["files"]["model.onnx"]["inputs"], about["inputs"]
    return about, lambda inputs: session.run(None, {name: np.asarray(inputs, entry["dtype"])})[0]


def assert_predicts(cli, run, paths, about, logits):
    rows = [json.loads(line) for line in cli("predict", run, *paths, "--json").out.splitlines()]
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert np.ptp(probabilities.max(1)) > 1e-3  # They depend on the input.
    assert [row["class"] for row in rows] == [about["classes"][index] for index in logits.argmax(1)]
    np.testing.assert_allclose([row["probability"] for row in rows], probabilities.max(1), atol=1e-5)


@pytest.fixture
def photos():
    paths = [Path("photos", name, f"{n}.png") for name in ("café", "dog") for n in range(5)]
    for n, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(n).integers(0, 256, (23 + 7 * n, 81 - 6 * n, 3 + n % 2), np.uint8)
        exif = Image.Exif()
        exif[0x0112] = 6 if n == 2 else 1
        Image.fromarray(pixels).save(path, exif=exif)
    return paths


TIMM = [
    "model=timm",
    "model.name=test_vit",
    "+model.img_size=32",
    "+model.depth=1",
    "model.pretrained=false",
    "data=image_folder",
    "data.root=photos",
]


@pytest.mark.parametrize("options", [[*TIMM, "data.size=32", "+model.pretrained_cfg_overlay={crop_mode:border}"], []])
def test_the_json_file_gives_predicts_probabilities_for_images(train, cli, photos, options):
    run = train(base=[*options, *QUICK, "optimizer.lr=0.001"])
    about, model = exported(cli, run)
    assert ("pad" in [step["op"] for step in about["image"]]) == bool(options)
    assert_predicts(cli, run, photos, about, model([prepared(path, about["image"]) for path in photos]))


@pytest.mark.parametrize("share", [0.875, 1.15])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_each_crop_mode_is_timms_and_is_described_exactly(photos, mode, share):
    import timm

    overlay = {"crop_mode": mode, "crop_pct": share, "input_size": (3, 33, 33)}
    model, pipeline = timm_model("test_resnet", 2, False, "weights", pretrained_cfg_overlay=overlay), Pipeline(None)
    pipeline.preprocessing = model.preprocessing
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for path in photos:
        np.testing.assert_allclose(prepared(path, pipeline.steps()), pipeline(path), atol=1e-5)
    for path in photos[4::2]:
        torch.testing.assert_close(pipeline(path), theirs(Image.open(path)))


def test_a_run_without_the_key_keeps_its_centre_crop(train, photos):
    base, squash = [*TIMM, "data.size=32", *QUICK], "+model.pretrained_cfg_overlay={crop_mode:squash}"
    centre, old, new = train(base=base), train(squash, "~model.crop_mode", base=base), train(squash, base=base)
    assert record(centre)["metrics"] == record(old)["metrics"] != record(new)["metrics"]


def test_the_json_file_gives_predicts_probabilities_for_a_table(train, cli):
    lines = [f"{n * 1.5},{'red' if n % 3 else 'blue'},{n % 7},{'yes' if n % 2 else 'no'}" for n in range(40)]
    Path("t.csv").write_text("\n".join(["z,colour,a,label", *lines]))
    Path("new.csv").write_text("a,colour,z\n3,red,7.5\n1,green,\n")
    run = train(base=["data=csv", "data.path=t.csv", "data.target=label", *QUICK])
    about, model = exported(cli, run)

    def encoded(cell, column):
        if "categories" in column:
            return [cell == category for category in column["categories"]]
        return [0 if cell is None else (cell - column["mean"]) / column["std"]]

    rows = [{"a": 3, "colour": "red", "z": 7.5}, {"a": 1, "colour": "green", "z": None}]
    features = [[x for column in about["columns"] for x in encoded(row[column["name"]], column)] for row in rows]
    assert about["inputs"][0]["shape"] == ["batch", 4] and about["image"] is None
    assert_predicts(cli, run, ["new.csv"], about, model(features))


def test_a_language_model_takes_any_length_of_its_alphabet(train, cli):
    from runner.models.gpt import GPT

    Path("t.txt").write_text("the naïve cat sat. " * 60, encoding="utf-8")
    sizes = ["data.context=16", "model.width=8", "model.depth=1", "model.heads=2"]
    run = train(base=["experiment=text", "data.path=t.txt", *sizes, *QUICK])
    about, model = exported(cli, run, "--program")
    assert about["alphabet"] == sorted(set("the naïve cat sat.")) and about["inputs"][0]["shape"] == ["batch", "length"]
    gpt, program = GPT(len(about["alphabet"]), 16, 8, 1, 2), torch.export.load(run / "export/model.pt2").module()
    gpt.load_state_dict(weights(run))
    for text in ("t", "naïve", "the cat sat. the"):
        tokens = torch.tensor([[about["alphabet"].index(character) for character in text]])
        torch.testing.assert_close(torch.from_numpy(model(tokens)), gpt(tokens))
        torch.testing.assert_close(program(tokens), gpt(tokens))


def exporter(model, call):
    return Exporter(model.eval(), lambda model, batch: None, [], [call(3), call(2)])


def test_a_hugging_face_model_is_exported_without_labels():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_positions=32, n_embd=8, n_layer=1, n_head=2))

    def batch(size, length=8):
        return {"input_ids": torch.randint(11, (size, length)), "attention_mask": torch.ones(size, length).long()}

    made = exporter(model, lambda size: ((), {"labels": batch(size)["input_ids"], **batch(size)}))
    assert "another length" in made.onnx(Path("m.onnx"))
    assert [entry["name"] for entry in made.signature()["outputs"]] == ["logits"]
    longer = batch(5, 21)
    longer["attention_mask"][0, 15:] = 0
    (logits,) = onnxruntime.InferenceSession("m.onnx").run(None, {k: v.numpy() for k, v in longer.items()})
    torch.testing.assert_close(torch.from_numpy(logits), model(**longer).logits)


class Scored(nn.Linear):
    def forward(self, x, targets=None):
        return super().forward(x), None if targets is None else (super().forward(x) - targets).square().mean()


class Conditional(nn.Linear):
    def forward(self, x, labels=None):
        return super().forward(x) + (0 if labels is None else labels)


@pytest.mark.parametrize(("kind", "names"), [(Scored, ["x"]), (Conditional, ["x", "labels"])])
def test_labels_stay_only_where_predictions_depend_on_them(kind, names):
    made = exporter(kind(4, 2), lambda size: ((torch.randn(size, 4), torch.randn(size, 2)), {}))
    assert [entry["name"] for entry in made.signature()["inputs"]] == names


class Looping(nn.Linear):
    def forward(self, x):
        return sum(nn.Linear.forward(self, x[:, step]) for step in range(x.shape[1]))


def test_a_length_that_tracing_fixes_is_said_to_be_fixed():
    made = exporter(Looping(6, 2), lambda size: ((torch.randn(size, 6, 6),), {}))
    assert made.signature()["inputs"][0]["shape"] == ["batch", "length", 6]
    assert "length is fixed" in made.program(Path("m.pt2")) and made.files["m.pt2"]["fixed_length"]

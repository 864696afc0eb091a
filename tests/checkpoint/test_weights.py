from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.parts import Net, blobs
from tests.support.runs import assert_close, record, rows, weights

STILL = ["optimizer.lr=0", "seed=5", "trainer.max_steps=1"]


def test_init_from_takes_every_kind_of_source(train):
    source = train()
    trained = weights(source)
    torch.save({f"module._orig_mod.{name}": value for name, value in trained.items()}, "wrapped.pth")
    torch.save({"state_dict": trained, "epoch": 3}, "nested.ckpt")
    for path in (
        source,
        source / "model.safetensors",
        source / "checkpoints/model_iter_15.pt",
        "wrapped.pth",
        "nested.ckpt",
    ):
        assert_close(weights(train(*STILL, f"init_from={path}")), trained, 0)


def test_init_from_reports_a_new_head_and_what_is_missing(train):
    source = train()
    run = train(*STILL, f"init_from={source}", "+model.classes=5", "+model.unused=true")
    for words in ("loaded 2 of the model's 6", "head.weight (3, 8) -> (5, 8)", "2 missing from the file"):
        assert words in train.result.out
    assert torch.equal(weights(run)["backbone.1.weight"], weights(source)["backbone.1.weight"])


class Touches:
    def __reduce__(self):
        return Path("ran").touch, ()


@pytest.mark.parametrize(
    ("content", "words"),
    [({"other": torch.ones(1)}, "no weight"), ({"x": Touches()}, "could run code"), ([1], "no state dict")],
)
def test_init_from_refuses_what_it_cannot_use(train, content, words):
    torch.save(content, "file.pt")
    train("init_from=file.pt", code=2)
    assert words in train.result.err and not Path("ran").exists()


def test_eval_gives_the_final_the_best_or_other_data(train, cli):
    run = train("monitor.metric=val/loss", "monitor.mode=max", "ema.decay=0.5")
    assert cli("eval", run).json() == record(run)["metrics"] | {"samples": 21}
    assert cli("eval", run, "--best").json()["val/loss"] == max(row["val/loss"] for row in rows(run, "val/loss"))
    model, (images, labels) = Net(), blobs(40, seed=1)
    model.load_state_dict(weights(run))
    expected = torch.nn.functional.cross_entropy(model(images), labels).item()
    assert cli("eval", run, "data.val_size=40").json()["val/loss"] == pytest.approx(expected, abs=1e-6)
    assert "only matters in training" in cli("eval", run, "optimizer.lr=1", code=2).err


def test_exported_files_give_the_models_outputs_at_any_batch_size(train, cli):
    import onnxruntime

    run = train("+model.batch_norm=true", "+model.dropout=0.5")
    assert cli("export", run, "--program", "--onnx").out.count("outputs within") == 3
    model, images = Net(batch_norm=True).eval(), blobs(7)[0]
    model.load_state_dict(load_file(run / "export/model.safetensors"))
    session = onnxruntime.InferenceSession(run / "export/model.onnx")
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"images": images.numpy()})[0]), model(images))
    torch.testing.assert_close(torch.export.load(run / "export/model.pt2").module()(images), model(images))


def test_an_export_with_other_outputs_is_not_kept(train, cli, monkeypatch):
    run = train()
    monkeypatch.setattr(
        "runner.inference.exporter.load_file", lambda path: {k: 2 * v for k, v in load_file(path).items()}
    )
    assert "differ" in cli("export", run, code=1).err and list((run / "export").iterdir()) == []

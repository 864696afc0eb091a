import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.utils.data import TensorDataset

import runner

SETTINGS = [
    "task=regression",
    "trainer.epochs=30",
    "loader.batch_size=12",
    "logger=none",
    "optimizer.momentum=0",
    "optimizer.lr=0.5",
]
INPUTS = torch.linspace(-1, 1, 48)[:, None]


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_large_targets_keep_their_differences(dtype):
    targets = (1_700_000_000 + torch.arange(48, dtype=torch.float64)).to(dtype)
    data, model = TensorDataset(INPUTS, targets), nn.Linear(1, 1)
    mae = "metrics.own._target_=torchmetrics.MeanAbsoluteError"
    result = runner.train(*SETTINGS, mae, model=model, train=data, val=data)
    assert result.metrics["val/mae"] < 0.05 and result.metrics["val/own"] < 0.05 and result.evaluate()["val/r2"] > 0.999
    assert [row["value"] for row in result.predict(INPUTS)] == pytest.approx(targets.tolist(), abs=0.1, rel=0)
    with safe_open(result.directory / "model.safetensors", "pt") as file:
        (offset,) = json.loads(file.metadata()["folds"])[0]["offset"]
    assert (model(INPUTS)[:, 0].double() + offset).tolist() == pytest.approx(targets.tolist(), abs=0.1, rel=0)
    assert "too large for fp32" in (result.directory / "train.log").read_text()


def test_years_are_folded_in_whole():
    data, model = TensorDataset(INPUTS, 2000 + 4 * INPUTS[:, 0].double()), nn.Linear(1, 1)
    runner.train(*SETTINGS, model=model, train=data)
    assert model(INPUTS)[:, 0].tolist() == pytest.approx(data.tensors[1].tolist(), abs=0.05)


def test_a_table_of_large_targets_in_eval_predict_and_export(train, cli):
    Path("t.csv").write_text("x,y\n" + "".join(f"{i % 11},{1_700_000_000 + i % 11}\n" for i in range(200)))
    table = ["experiment=table", "data.path=t.csv", "data.target=y", "model.dropout=0", "optimizer.lr=0.01"]
    run = train(*table, base=["logger=none"])
    assert cli("eval", run).json()["val/rmse"] < 0.3
    values = [json.loads(line)["value"] for line in cli("predict", run, "t.csv", "--json").out.splitlines()]
    assert values == pytest.approx([1_700_000_000 + i % 11 for i in range(200)], abs=0.5, rel=0)
    cli("export", run)
    assert json.loads((run / "export/model.json").read_text())["target_offset"] == [1_700_000_005]

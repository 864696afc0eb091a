import csv
from pathlib import Path

import numpy as np
import pytest
import torch

from runner.models.mlp import MLP
from tests.support.runs import assert_same_run, callback, record, weights

BASE = ["experiment=table", "data.path=train.csv", "data.val_path=val.csv", "data.target=price", "logger=none"]
BASE += ["trainer.epochs=12", "optimizer.lr=0.01", "trainer.threads=1"]


def write(name, size, seed):
    rng = np.random.default_rng(seed)
    area, is_town = rng.uniform(20, 200, size), rng.random(size) < 0.5
    price = 3000 * area + 90_000 * is_town + 500_000
    lines = (f"{a},{'town' if t else 'land'},{p}\n" for a, t, p in zip(area, is_town, price, strict=True))
    Path(name).write_text("area,place,price\n" + "".join(lines))
    return area, is_town, price


def test_folded_weights_metrics_and_predictions_are_in_the_targets_units(train, cli):
    (seen, _, _), (area, is_town, price) = write("train.csv", 200, 0), write("val.csv", 50, 1)
    run = train(callback("Trip", at=30), base=BASE, code=143)
    cli("resume", run)
    assert_same_run(run, train(base=BASE))

    model = MLP([3], 1, [64, 64], dropout=0.1).eval()
    model.load_state_dict(weights(run))
    features = np.stack([(area - seen.mean()) / seen.std(), ~is_town, is_town], axis=1)
    predicted = model(torch.tensor(features).float())[:, 0].detach().numpy()
    errors = predicted - price
    expected = {
        "val/rmse": np.sqrt((errors**2).mean()),
        "val/mae": abs(errors).mean(),
        "val/r2": 1 - (errors**2).mean() / price.var(),
    }
    assert expected["val/r2"] > 0.98
    for metrics in (record(run)["metrics"], cli("eval", run).json()):
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert "outputs within" in cli("export", run).out

    Path("train.csv").unlink()
    Path("new.csv").write_text(f"place;area\n{'town' if is_town[0] else 'land'};{str(area[0]).replace('.', ',')}\n")
    (row,) = csv.DictReader(cli("predict", run, "new.csv").out.splitlines())
    assert (row["row"], float(row["value"])) == ("2", pytest.approx(predicted[0], rel=1e-5))


def test_a_table_of_classes_predicts_their_names(train, cli):
    write("train.csv", 200, 0)
    _, is_town, _ = write("val.csv", 20, 1)
    run = train("task=classification", "data.target=place", base=BASE)
    found = [row["class"] for row in csv.DictReader(cli("predict", run, "val.csv").out.splitlines())]
    assert found == ["town" if town else "land" for town in is_town]
    train("task=classification", base=BASE, code=2)
    assert "task=regression" in train.result.err


def test_targets_stay_as_they_are_for_a_model_that_cannot_take_the_fold(train):
    Path("squashed.py").write_text(
        "from torch import nn\ndef net(**_):\n    return nn.Sequential(nn.Linear(3, 1), nn.Softplus())\n"
    )
    write("train.csv", 20, 0), write("val.csv", 5, 1)
    run = train("model._target_=squashed.net", "trainer.epochs=1", base=BASE)
    assert "not standardised" in train.result.err and record(run)["metrics"]["val/rmse"] > 500_000

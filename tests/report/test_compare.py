import csv
import io
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def runs(store):
    store("a", [0.9, 0.5], width=1, seed=0)
    store("b", [0.9, 0.7], width=1, seed=1)
    store("c", [0.1, 0.8], width=2)
    store("d", [0.99], width=3, status="diverged", error="The loss is nan at step 3.")
    store("e", [0.99], width=2, seed=1, status="running")


@pytest.mark.usefixtures("runs")
def test_rows_are_grouped_over_seeds_and_ranked(cli):
    rows = cli("compare", "runs", "runs/a", "--json").json()
    assert [(row["config"], row["n"], row["runs"]) for row in rows] == [
        ({"model.width": 2}, 1, ["runs/c", "runs/e"]),
        ({"model.width": 1}, 2, ["runs/a", "runs/b"]),
        ({"model.width": 3}, 0, ["runs/d"]),
    ]
    assert [row["mean"] for row in rows] == [0.8, pytest.approx(0.6), None]
    assert [row["std"] for row in rows] == [None, pytest.approx(np.std([0.5, 0.7], ddof=1)), None]
    text = cli("compare", "runs").out
    assert "runs/d: diverged: The loss is nan at step 3." in text and "runs/e: killed" in text


@pytest.mark.usefixtures("runs")
def test_ranking_by_the_best_or_by_another_metric(cli):
    def means(*flags):
        return [row["mean"] for row in cli("compare", "runs", "--json", *flags).json()[:2]]

    assert means("--best") == pytest.approx([0.9, 0.8])
    assert means("--metric", "val/loss") == pytest.approx([0.2, 0.4])
    assert means("--metric", "val/loss", "--best") == pytest.approx([0.1, 0.2])
    assert '"val/loss"' in cli("compare", "runs", "--metric", "vall/loss", code=2).err


def test_a_different_option_is_one_column_and_a_broken_record_is_listed(cli, store):
    store("a", [0.5])
    store("b", [0.6], optimizer="adam")
    store("c", [0.6])
    Path("runs/c/run.json").write_text("{")
    rows = cli("compare", "runs", "--json").json()
    assert [row["config"] for row in rows[:2]] == [{"optimizer": "adam"}, {"optimizer": "sgd"}]
    assert rows[2]["failed"][0]["status"] == "unreadable"


def test_users_text_stays_text_in_csv_and_the_terminal(cli, store, monkeypatch):
    values = ["=cmd()", "[bold]x[/bold]", "\x1b[2J", 'a,"b"', -3]
    for index, value in enumerate(values):
        store(str(index), [0.9 - index / 10], name=value)
    cells = [row[0] for row in csv.reader(io.StringIO(cli("compare", "runs", "--csv").out))]
    assert cells == ["model.name", "'=cmd()", "[bold]x[/bold]", r"\x1b[2J", 'a,"b"', "-3"]
    monkeypatch.setenv("FORCE_COLOR", "1")
    screen = cli("compare", "runs").out
    assert "[bold]x[/bold]" in screen and "\x1b[2J" not in screen

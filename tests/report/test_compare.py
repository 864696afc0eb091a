import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from runner.report.best import best_setting
from runner.report.runs import find_runs
from tests.support.runs import TINY, callback, record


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


def amend(folder, **changes):
    path = Path("runs", folder, "run.json")
    content = json.loads(path.read_text())
    for key, value in changes.items():
        content[key] = content[key] | value if isinstance(value, dict) else value
    path.write_text(json.dumps(content))


def test_floats_are_short_in_the_table_and_whole_in_csv_and_json(store, cli):
    store("a", [0.912345678], rate=0.00123456789)
    store("b", [0.5], rate=0.00123466789)
    text = cli("compare", "runs").out
    assert " 0.9123 " in text and " 0.0012346 " in text and " 0.0012347 " in text
    for flag in ("--csv", "--json"):
        assert all(number in cli("compare", "runs", flag).out for number in ("0.912345678", "0.00123456789"))


def test_test_metrics_are_columns_that_do_not_rank(store, cli):
    for name, seed, width, val, test in [("a", 0, 1, 0.9, 0.2), ("b", 1, 1, 0.8, 0.4), ("c", 0, 2, 0.5, 0.99)]:
        store(name, [val], seed=seed, width=width)
        amend(name, metrics={"test/accuracy": test})
    assert [row["metrics"]["test/accuracy"] for row in cli("compare", "runs", "--json").json()] == pytest.approx(
        [0.3, 0.99]
    )
    assert "test/accuracy" in cli("compare", "runs").out
    assert cli("compare", "runs", "--column=val/loss", "--csv").out.splitlines()[0].endswith(",val/loss")
    assert "test/accuracy" in cli("compare", "runs", "--column=test/acuracy", code=2).err


def test_a_pruned_setting_has_no_rank_and_is_no_failure(store, cli):
    store("a", [0.5], width=1)
    store("b", [0.99], width=2, status="pruned")
    amend("b", step=30)
    _, row = cli("compare", "runs", "--json").json()
    assert (row["rank"], row["mean"], row["failed"], row["pruned"][0]["step"]) == (None, None, [], 30)
    assert "pruned at step 30 with 0.99" in cli("compare", "runs").out


def test_pruned_settings_are_ordered_by_their_rung_whatever_its_step(store, cli):
    for name, step, total in [("a", 90, 810), ("b", 69, 207)]:
        store(name, [0.5], width=step, status="pruned")
        amend(name, step=step, total_steps=total)
    assert [row["runs"] for row in cli("compare", "runs", "--json").json()] == [["runs/b"], ["runs/a"]]


def test_best_values_beside_final_test_metrics_are_told_apart(store, cli):
    store("a", [0.9, 0.5])
    amend("a", metrics={"test/accuracy": 0.4})
    assert "those of the final weights" in cli("compare", "runs", "--best").out
    assert "final weights" not in cli("compare", "runs").out
    assert "is a folder" in cli("report", "runs", "-o", "runs", code=2).err


def test_runs_are_averaged_over_the_keys_of_sweep_over(store, cli):
    for number, (site, seed) in enumerate([("x", 0), ("y", 0), ("x", 1)]):
        store(str(number), [0.1 * (number + 1)], seed=seed, site=site)
        amend(str(number), format=3, config={"sweep": {"over": ["model.site"]}})
    rows = cli("compare", "runs", "--json").json()
    assert [(row["config"], row["n"]) for row in rows] == [({"seed": 1}, 1), ({"seed": 0}, 2)]


def test_tags_show_in_every_format_and_split_no_repeats(runs, cli):
    cli("tag", "runs/a", "=odd", "--note=first try")
    for flags in ([], ["--csv"], ["--markdown"], ["--latex"]):
        text = cli("compare", "runs", *flags).out
        assert "=odd (1 of 2)" in text and "first try" in text
    assert "'=odd" in cli("compare", "runs", "--csv").out
    row = cli("compare", "runs", "--json").json()[1]
    assert (row["n"], row["tags"], row["notes"]) == (2, ["=odd"], {"runs/a": "first try"})
    Path("runs/a/tags.json").write_text("{")
    assert "Cannot read runs/a/tags.json" in cli("compare", "runs").out
    assert "Cannot read runs/a/tags.json" in cli("compare", "runs", "--where=tag!=keep", code=2).err


def test_a_running_job_shows_its_latest_score_and_has_no_rank(store, cli, monkeypatch):
    monkeypatch.setattr("runner.report.runs.is_locked", lambda _: True)
    store("a", [0.5], width=1)
    store("b", [0.99, 0.8], width=2, status="running")
    amend("b", metrics={"val/accuracy": 0.99})
    _, row = cli("compare", "runs", "--json").json()
    assert (row["rank"], row["mean"]) == (None, None)
    assert row["running"] == [{"run": "runs/b", "status": "running", "step": 2, "value": 0.8}]
    for flags in ([], ["--markdown"]):
        assert "running at step 2 with 0.8" in cli("compare", "runs", *flags).out
    assert "runs/b: step 2: 0.8" in cli("compare", "runs", "--csv").out
    assert cli("compare", "runs", "--where=val/accuracy=0.8", "--json").json()[0]["runs"] == ["runs/b"]


def test_a_key_that_a_config_lacks_is_not_shown_as_null(store, cli):
    store("a", [0.9], rate=0.1)
    store("b", [0.8], rate=None, width=1)
    store("c", [0.7], width=2)
    lines = [line.split() for line in cli("compare", "runs").out.splitlines()[1:]]
    assert [line[1:3] for line in lines] == [["model.rate", "model.width"], ["0.1", "-"], ["null", "1"], ["-", "2"]]


def test_of_tied_settings_the_first_jobs_stands_for_the_sweep(store):
    store("0", [0.5], width=2)
    store("1", [0.5], width=1)
    assert best_setting("runs").config == {"model.width": 2}


@pytest.mark.slow
def test_a_job_keeps_the_tags_from_before_its_start_and_is_known_once_deleted(spawn, cli):
    config = [*TINY, "lr_policy=wsd", "lr_policy.warmup_steps=3", "sweep.share=true", callback("Trip", at=2)]
    spawn("-m", *config, "sweep.fail_fast=true", "trainer.max_steps=15,10", "hydra.sweep.dir=sweep").wait(1)
    assert [run.status for run in find_runs(["sweep"])] == ["not started", "interrupted"]
    cli("tag", "sweep", "all")
    cli("tag", "sweep/0", "long")
    spawn("resume", "sweep").wait(0)
    assert record("sweep/1")["shared"]
    assert [run.tags for run in find_runs(["sweep"])] == [("all", "long"), ("all",)]
    shutil.rmtree("sweep/1")
    cli("tag", "sweep", "later")
    assert "sweep/1: deleted" in cli("compare", "sweep").out and not Path("sweep/1").exists()
    assert [job["status"] for job in cli("status", "sweep", "--json").json()] == ["finished", "deleted"]


def test_a_column_can_be_what_the_runs_have_spent(train, cli):
    runs = [train(f"trainer.max_steps={steps}", "loader.batch_size=4") for steps in (2, 3)]
    flags = [f"--column={name}" for name in ("samples", "tokens", "flops", "seconds")]
    rows = sorted(cli("compare", *runs, *flags, "--json").json(), key=lambda row: row["config"]["trainer.max_steps"])
    short, long = (row["metrics"] for row in rows)
    assert (short["samples"], long["samples"], long["tokens"]) == (8, 12, None)
    assert long["flops"] == 1.5 * short["flops"] > 0 and long["seconds"] > 0
    assert 'has no "tokens": its samples have no fixed number of tokens' in cli("compare", *runs, *flags).out
    assert " 12 |" in cli("compare", *runs, *flags, "--markdown").out
    assert 'Did you mean "flops"' in cli("compare", *runs, "--column=FLOPs", code=2).err

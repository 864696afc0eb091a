import json
from pathlib import Path

import pytest

from runner.errors import ConfigError
from runner.report.runs import find_runs
from runner.report.where import matching
from runner.store.tags import Tags, read_tags


@pytest.fixture
def study(store, cli):
    store("a", [0.5, 0.7], width=8, rate=0.001, norm=True, sizes=[1, 2])
    store("b", [0.9], width=16, rate=0.1, norm=None, optimizer="adam", name="007")
    store("c", [0.3], status="failed", width=16)
    for name, day in zip("abc", ("01T09", "02T09", "02T15"), strict=True):
        path = Path("runs", name, "run.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"started": f"2026-12-{day}:00:00"}))
    cli("tag", "runs/a", "best", "für paper", "--note", "lr<1 and x=2")


def chosen(*expressions):
    return "".join(Path(run.path).name for run in matching(find_runs(["runs"]), expressions))


def test_where_compares_config_metrics_tags_status_and_dates(study):
    expected = {
        "model.rate<0.01": "a",
        "model.rate = 1e-3": "a",
        "model.rate!=0.1": "a",
        "model.width==16.0": "bc",
        "model.norm=true": "a",
        "model.norm=null": "b",
        "model.sizes=[1,2]": "a",
        "model.name=007": "b",
        "optimizer=adam": "b",
        "val/accuracy>=0.7": "ab",
        "val/accuracy>0.7": "b",
        "loss<=1": "abc",
        "status=failed": "c",
        "status=running": "",
        "tag=für paper": "a",
        "tag!=best": "bc",
        "note=lr<1 and x=2": "a",
        "started>2026-12-01": "bc",
        "started<=2026-12-01": "a",
        "started=2026-12-02": "bc",
        "started>2026-12-02T12:00": "c",
        "ended<2030-01-01": "",
    }
    assert {expression: chosen(expression) for expression in expected} == expected
    assert chosen("model.width=16", "status!=failed") == "b"


def test_a_mistaken_comparison_is_refused_with_the_fix(study):
    for expression, message in {
        "model.widht=8": 'Did you mean "model.width"',
        "val/acuracy>0.5": 'Did you mean "val/accuracy"',
        "tag!=bets": 'Did you mean "best"',
        "model.rate": "in quotes for the shell",
        "model.rate=>1": "one comparison",
        "model.rate=1 and seed=0": "Repeat --where",
        "model.rate<small": "compares numbers and dates",
        "started>yesterday": "write a date as",
    }.items():
        with pytest.raises(ConfigError, match=message):
            chosen(expression)


def test_compare_ranks_only_the_runs_that_match(study, cli):
    assert [row["runs"] for row in cli("compare", "runs", "--where=model.width<10", "--json").json()] == [["runs/a"]]
    assert "None of the 3 runs" in cli("compare", "runs", "--where=model.width<1", code=2).err


def test_tags_are_added_and_removed_without_touching_the_record(study, cli):
    before = Path("runs/a/run.json").read_bytes()
    cli("tag", "runs", "all")
    cli("tag", "runs/a", "best", "--remove")
    assert read_tags("runs/a") == Tags(("all", "für paper"), "lr<1 and x=2")
    cli("tag", "runs/a", "--note=")
    assert [read_tags(f"runs/{name}") for name in "ab"] == [Tags(("all", "für paper")), Tags(("all",))]
    assert "all, für paper" in cli("tag", "runs").out
    assert Path("runs/a/run.json").read_bytes() == before


def test_mistaken_tags_are_refused(study, cli):
    assert 'Did you mean "best"' in cli("tag", "runs/a", "bets", "--remove", code=2).err
    assert "is a run, not a tag" in cli("tag", "runs/a", "runs/b", "best", code=2).err
    assert "cannot be a tag" in cli("tag", "runs/a", "", code=2).err
    for content in ("{", "[]", '{"tags": "best"}'):
        Path("runs/a/tags.json").write_text(content)
        assert "runs/a/tags.json" in cli("tag", "runs/a", code=2).err


def test_the_logged_rate_is_not_taken_for_the_configured_one(store):
    store("a", [0.5], lr=0.001)
    with pytest.raises(ConfigError, match=r'no run has "lr"\. Did you mean "model\.lr"'):
        chosen("lr>0.01")


def test_choosing_among_a_settings_repeats_by_their_score_is_warned_of(store, cli):
    for name, score, width, seed in (("a", 0.9, 1, 0), ("b", 0.5, 1, 1), ("c", 0.2, 2, 0)):
        store(name, [score], seed=seed, width=width)
    assert "biases its mean. Left out: runs/b." in cli("compare", "runs", "--where=val/accuracy>0.6").err
    for where in (["val/accuracy>0.3"], ["seed=0"], ["seed=0", "val/accuracy>0.6"]):
        assert not cli("compare", "runs", *(f"--where={each}" for each in where)).err


def test_where_knows_what_a_run_has_spent(train):
    short, _ = train("trainer.max_steps=2"), train("trainer.max_steps=3")  # in batches of 12
    assert [Path(run.path).name for run in matching(find_runs(["."]), ["samples<=24"])] == [short.name]

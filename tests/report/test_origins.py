import json
import shutil
from pathlib import Path

import pytest

from tests.support.runs import callback, record
from tests.support.samples import TABLE, write_table


def note(folder, **entries):
    Path("runs", folder, "run.json").write_text(json.dumps(record(Path("runs", folder)) | entries))


@pytest.fixture
def rows(cli):
    return lambda: [(row["config"], row["n"]) for row in cli("compare", "runs", "--json").json()]


def test_only_a_resume_that_bears_on_the_result_parts_seeds(train, cli):
    stop = callback("Trip", at=6)
    runs = [train(stop, f"seed={seed}", f"optimizer.lr={lr}", code=143) for seed, lr in enumerate([0.02, 0.02, 0.1])]
    for run, overrides in zip(runs, ([], ["log.period=3", "checkpoint.keep=1"], ["optimizer.lr=0.02"]), strict=True):
        cli("resume", run, *overrides)
    found = {row["n"]: row["config"] for row in cli("compare", *runs, "--json").json()}
    assert found == {2: {"changed on the way": None}, 1: {"changed on the way": "step 6: optimizer.lr=0.02 (was 0.1)"}}
    cli("report", *runs, "-o", "page.html")
    assert "step 6: optimizer.lr=0.02" in Path("page.html").read_text()


def test_seeds_of_one_table_merge_and_those_of_another_do_not(train, cli):
    write_table("rows.csv")
    runs = [train(f"seed={seed}", base=TABLE) for seed in (0, 1)]
    write_table("rows.csv", scale=1000)
    found = cli("compare", *runs, train("seed=2", base=TABLE), "--json").json()
    assert [(list(row["config"]), row["n"]) for row in found] == [(["data fingerprint"], 2), (["data fingerprint"], 1)]


def test_other_code_parts_seeds(store, rows):
    for seed, name in enumerate("abcd"):
        store(name, [0.9 - seed / 10], seed=seed)
        note(name, code={"hash": "new" if name == "c" else "old"})
    note(
        "a", resumes=[{"step": 2, "overrides": [], "code": {"hash": "old"}}, {"step": 3, "overrides": [], "code": None}]
    )
    note("d", resumes=[{"step": 2, "overrides": [], "code": {"hash": "new"}}])
    assert rows() == [
        ({"changed on the way": None, "code hash": "old"}, 2),
        ({"changed on the way": None, "code hash": "new"}, 1),
        ({"changed on the way": "step 2: code new", "code hash": "old"}, 1),
    ]


def test_a_copy_is_not_counted_and_a_second_run_of_a_seed_has_its_own_row(store, rows, cli):
    store("a", [0.9])
    store("b", [0.7], seed=1)
    store("c", [0.5])
    shutil.copytree("runs/a", "runs/copy")
    assert rows() == [({"run of its seed": 1}, 2), ({"run of its seed": 2}, 1)]
    assert "runs/copy: not counted: it is a copy of runs/a" in cli("compare", "runs").out


def test_a_branch_is_a_resume_with_overrides_or_else_a_copy(store, rows):
    for name, value in (("a", 0.9), ("b", 0.5), ("parent", 0.9)):
        store(name, [value])
    note("a", parent={"directory": "runs/parent", "step": 4, "overrides": []})
    note("b", parent={"directory": "runs/parent", "step": 4, "overrides": ["ema.decay=0.9"]})
    assert rows() == [({"changed on the way": None}, 1), ({"changed on the way": "step 4: ema.decay=0.9"}, 1)]

"""Each pause of `status --watch` moves a made-up sweep on by one stage, so nothing depends on time."""

import json
from pathlib import Path

import pytest

from runner.store.tags import Tags, write_tags


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content) + "\n")


def job(number, status, step, score=None):
    progress = {"status": status, "step": step, "total_steps": 100, "metrics": {"val/f1": score} if score else {}}
    write(f"sweep/{number}/run.json", {"format": 5, "monitor": {"metric": "val/f1", "mode": "max"}, **progress})
    write(f"sweep/{number}/metrics.jsonl", {"iter": step - 1, "loss": 0.25, "time": 2.0, "eta": ""})


@pytest.fixture
def locks(monkeypatch):
    held = set()
    monkeypatch.setattr("runner.report.status.is_locked", lambda path: path.name in held)
    return held


@pytest.fixture
def stages(locks, monkeypatch):
    def story():
        write("sweep/.lock", "")
        locks.add("sweep")
        yield
        write("sweep/sweep.json", {"format": 5, "jobs": ["0", "1"]})
        for number in (0, 1):
            write(f"sweep/.jobs/{number}.json", {"format": 5})
        yield
        locks.add("0")
        job(0, "running", 40, 0.75)
        yield
        yield
        job(0, "finished", 100, 0.8)
        job(1, "finished", 100, 0.7)
        locks.clear()
        yield

    steps = story()
    monkeypatch.setattr("runner.report.status_view.time.sleep", lambda _: next(steps))


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines() if not line.startswith("run ")]


def test_a_sweep_is_shown_from_before_its_launch_to_its_end(cli, stages):
    assert lines(cli("status", "sweep", "--watch").out) == [
        "Waiting for a run to start in sweep.",
        *("sweep starting", "1 starting."),
        *("sweep/0 waiting", "sweep/1 waiting", "2 waiting."),
        *("sweep/0 running ####...... 40/100 0.25 val/f1 0.75 0:02:00", "1 running, 1 waiting."),
        "sweep/0 finished ########## 100/100 0.25 val/f1 0.8",
        "sweep/1 finished ########## 100/100 0.25 val/f1 0.7",
        "2 finished.",
    ]


def test_where_may_name_a_metric_that_is_yet_to_come(cli, stages):
    out = cli("status", "sweep", "--watch", "--where", "val/f1>0.72").out
    assert "sweep/0  running" in out and "sweep/1" not in out
    assert "no comparison" in cli("status", "--watch", "--where", "f1", code=2).err
    assert "no run has" in cli("status", "sweep", "--watch", "--where", "f2=1", code=2).err


def test_a_low_terminal_shows_what_is_going_and_ctrl_c_leaves_the_whole_table(cli, locks, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "LINES": "8", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("runner.report.status_view.time.sleep", interrupt)
    for number in range(30):
        job(number, "running" if number == 29 else "finished", 50)
    locks.add("29")
    write_tags("sweep/29", Tags(("[red]",), "a\x07b"))
    live, _, after = cli("status", "sweep", "--watch", code=130).out.partition("\x1b[?25h")  # The cursor is back.
    assert "sweep/29" in live and "sweep/28" not in live and "25 more rows" in live
    assert "[red]" in live and "a\\x07b" in live
    assert after.count("sweep/") == 30


def test_status_chooses_by_what_it_shows_and_has_tags_and_notes(cli, locks):
    write("sweep/sweep.json", {"format": 5, "jobs": ["0", "1"], "search": {"n_trials": 5}})
    write("sweep/.jobs/1.json", {"format": 5})
    job(0, "finished", 100)
    write_tags("sweep/0", Tags(("a", "b"), "Figure 3"))
    locks.add("sweep")
    assert lines(cli("status", "sweep", "--where=tag=b").out) == ["sweep/0 finished 100/100 0.25 a b Figure 3"]
    waiting = lines(cli("status", "sweep", "--where=status=waiting").out)
    assert waiting == ["sweep/1 waiting", "sweep waiting trials still to draw: 3"]
    assert cli("status", "sweep", "--where=status=failed").out == "No runs in sweep match --where.\n"


def test_a_resume_that_is_launched_with_the_watch_is_not_missed(cli, locks, monkeypatch):
    def story():
        locks.add("0")
        job(0, "running", 120)
        yield
        locks.clear()
        job(0, "finished", 200)
        yield

    job(0, "finished", 100)
    steps = story()
    monkeypatch.setattr("runner.report.status_view.time.sleep", lambda _: next(steps))
    assert lines(cli("status", "sweep/0", "--watch").out)[1::2] == ["1 finished.", "1 running.", "1 finished."]


def test_a_job_can_be_tagged_while_it_waits(cli):
    write("sweep/sweep.json", {"format": 5, "jobs": ["0"]})
    write("sweep/.jobs/0.json", {"format": 5})
    cli("tag", "sweep/0", "later")
    assert lines(cli("status", "sweep").out) == ["sweep/0 not started later"]
    assert "is not a directory" in cli("tag", "sweep/1", "later", code=2).err

import base64
import io
import json
import random
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from runner.report.leaderboard import Leaderboard
from runner.report.panels import panels
from runner.report.panels.study import Study
from runner.report.runs import find_runs
from runner.stats.reporter import RunInfo
from runner.stats.tensorboard import TensorBoard

HOSTILE = '<a href="x">&lt;%{x}</a>'
LAYERS = [
    {"names": ["stem", "blocks.[0-1]"], "more": 0, "elements": 90, "steps": [[0, 45]]},
    {"names": ["head"], "more": 0, "elements": 10, "steps": []},
]
STAGES = [[0, 10, 90], [45, 100, 0]]


def write(folder, score=0.5, model=None, logged=None, **record):
    directory = Path("runs", str(folder))
    directory.mkdir(parents=True)
    content = {"format": 3, "status": "finished", "step": 90, "total_steps": 90, "overrides": []}
    content |= {"metrics": {"val/accuracy": score}, "monitor": {"metric": "val/accuracy", "mode": "max"}}
    content |= {"config": {"seed": 0, "model": model or {"name": str(folder)}}, **record}
    (directory / "run.json").write_text(json.dumps(content))
    steps = range(content["step"] if logged is None else logged)
    (directory / "metrics.jsonl").write_text("".join(json.dumps({"iter": i, "loss": 1.0}) + "\n" for i in steps))
    return directory


def sweep(jobs, **record):
    Path("runs/sweep.json").write_text(json.dumps({"format": 3, "jobs": list(map(str, range(jobs))), **record}))


def drawn(*directories):
    found = panels(Leaderboard(find_runs(directories or ["runs"])))
    json.dumps([panel.figure for panel in found], allow_nan=False)
    return {panel.title: panel for panel in found}


def labels(panel):
    return [each["text"] for each in panel.figure["layout"]["annotations"]]


def bars(panel):
    found = [each for each in panel.figure["data"] if each["type"] == "bar"]
    return [(each["name"], each["base"][0], each["base"][0] + each["x"][0]) for each in found]


def shares(panel):
    return {each["hovertext"].split("<br>")[0]: each["x"][0] for each in panel.figure["data"]}


def pruned_search(name="kind"):
    """Nine trials, of which the later are better. The last three pass the first rung, and the last the second."""
    for job in range(9):
        end = {"status": "pruned", "step": 10 if job < 6 else 30} if job < 8 else {}
        write(job, 0.95, {"lr": 10.0 ** (job - 8), "drop": [1, 11, 6][job % 3], name: [name, "b"][job % 2]}, **end)
    first = {"rung": 0, "scores": {str(job): job / 10 for job in range(9)}, "survivors": ["8", "7", "6"]}
    second = {"rung": 1, "scores": {"6": 0.7, "7": 0.8, "8": 0.9}, "survivors": ["8"]}
    space = {"model.lr": {"low": 1e-8, "high": 1, "log": True}, "+model.drop": {"low": 1, "high": 11, "log": False}}
    sweep(9, judgements=[first, second], search={"space": space})


def test_a_plain_run_has_no_panel():
    write("a", stages=[[0, 100, 0]], frozen=[])
    assert drawn() == {}


def test_freezing_names_the_layers_and_ends_where_each_run_ended():
    write("a", stages=STAGES, frozen=LAYERS)
    write("b", stages=STAGES, frozen=LAYERS, status="diverged", step=0, logged=6)
    panel = drawn()["Freezing"]
    whole = [("frozen", 0, 45), ("trained", 45, 90), ("trained", 0, 90)]
    assert bars(panel) == [*whole, ("frozen", 0, 6), ("trained", 0, 6)]
    assert {"stem, blocks.[0-1]", "head", "<b>runs/b, diverged at step 6</b>"} <= set(labels(panel))


def test_freezing_claims_nothing_of_the_steps_before_its_rules_changed():
    write("a", stages=STAGES, frozen=LAYERS, resumes=[{"step": 20, "overrides": ["+freezer.rules.a.regex=stem"]}])
    assert bars(drawn()["Freezing"]) == [("frozen", 20, 45), ("trained", 45, 90), ("trained", 20, 90)]


def test_older_runs_fall_back_to_counts_and_say_so():
    write("a", stages=STAGES)
    write("b", stages=STAGES, status="failed", step=6)
    panel = drawn()["Freezing, by count"]
    lines = [(each["x"], each["y"]) for each in panel.figure["data"] if each["mode"] == "lines"]
    assert lines == [([0, 45, 90], [10, 100, 100]), ([0, 6], [10, 10])]
    assert "older" in panel.note


def test_a_keys_share_is_the_adjusted_r_squared_of_the_ranks():
    from scipy.stats import kruskal

    grid, noise = list(product(range(3), range(4), "xy")), random.Random(0)
    scores = [round(a + 0.3 * b + noise.random(), 1) for a, b, _ in grid]
    for job, (a, b, c) in enumerate(grid):
        write(job, scores[job], {"a": a, "b": b, "c": c})
    panel = drawn()["Which keys mattered"]
    for column, key in enumerate("abc"):
        values = {setting[column] for setting in grid}
        h = kruskal(*([s for s, each in zip(scores, grid, strict=True) if each[column] == v] for v in values)).statistic
        expected = 1 - (1 - h / 23) * 23 / (24 - len(values))
        assert shares(panel)[f"model.{key}"] == pytest.approx(max(expected, 0))
    assert ["luck" in each["hovertext"] for each in panel.figure["data"]][::2] == [False, True]


def test_a_best_value_in_the_middle_of_a_range_is_found_and_divergence_counts():
    draw = random.Random(0).random
    for job in range(40):
        lr = draw()
        write(job, -abs(lr - 0.4), {"lr": lr, "idle": draw()}, status="diverged" if lr > 0.9 else "finished")
    panel = drawn()["Which keys mattered"]
    assert shares(panel)["model.lr"] > 0.7 and shares(panel)["model.idle"] < 0.2
    assert "40 settings" in panel.note and "diverged" in panel.note


@pytest.mark.parametrize(
    ("jobs", "slope", "said"), [(7, 1, "there are 7"), (8, 1, "Too little data for model.a"), (8, 0, "the same")]
)
def test_too_little_data_is_said_and_not_drawn(jobs, slope, said):
    for job in range(jobs):
        write(job, slope * job, {"a": f"a{job}", "b": f"b{job}"})
    panel = drawn()["Which keys mattered"]
    assert panel.figure is None and said in panel.note


def test_a_pruned_search_shows_every_trial_at_the_first_rung():
    pruned_search()
    found = drawn()
    assert "9 settings by val/accuracy at rung 1" in found["Which keys mattered"].note
    trials = [each["x"] for each in found["The search's trials"].figure["data"] if "hovertext" in each]
    assert np.allclose(trials, [[job / 8, [0, 1, 0.5][job % 3], 1 - job % 2, job / 8] for job in range(9)])


def test_a_setting_that_diverged_after_a_good_first_rung_counts_as_last():
    pruned_search()
    path = Path("runs/7/run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "diverged"}))
    scores = [score for _, score in Study(Leaderboard(find_runs(["runs"]))).scores.settings]
    assert scores == [0.8, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.0, None]


def test_each_setting_ends_at_the_rung_where_it_was_pruned():
    pruned_search()
    panel = drawn()["Where settings were pruned"]
    ends = [(*e["x"], *e["y"], e["marker"]["symbol"]) for e in panel.figure["data"] if e["mode"] == "markers"]
    assert ends == [*((0, job / 10, "x") for job in range(6)), (1, 0.7, "x"), (1, 0.8, "x"), (2, 0.95, "circle")]
    assert "Rung 1: 3 of 9 went on. Rung 2: 1 of 3 went on." in panel.note
    note = drawn("runs/0", "runs/8")["Where settings were pruned"].note
    assert "Rung 1: 3 of 9 went on." in note and "This report has 2 of those 9 settings." in note
    Path("runs/sweep.json").unlink()
    assert "6 runs at step 10, 2 runs at step 30" in drawn()["Where settings were pruned"].note


def test_the_tree_joins_shared_jobs_and_branches_to_their_parents():
    write(0)
    shared = {"job": "../0", "step": 30}
    job = write(1, step=50, shared=shared).absolute()
    write("b", step=70, shared=shared, parent={"directory": str(job), "step": 40, "overrides": ["lr=1"]})
    write("apart")
    panel = drawn()["Branches"]
    lines = [(each["x"], each["y"]) for each in panel.figure["data"] if each["mode"] == "lines"]
    assert lines == [([0, 90], [0, 0]), ([30, 30], [0, 1]), ([30, 50], [1, 1]), ([40, 40], [1, 2]), ([40, 70], [2, 2])]
    assert labels(panel)[2] == "runs/b lr=1" and "saved 70 steps" in panel.note
    assert labels(drawn("runs/b")["Branches"]) == ["runs/1 (not in this report)", "runs/b lr=1"]


def test_a_run_that_is_its_own_ancestor_is_drawn_once():
    write(0, shared={"job": "../1", "step": 3})
    write(1, shared={"job": "../0", "step": 5})
    assert len(labels(drawn()["Branches"])) == 2


def log_images(directory, *logged):
    board = TensorBoard(RunInfo(directory, {}, 0))
    for step, name, images in logged:
        board.images(step, name, images)
    board.close("finished")
    return next(directory.glob("tensorboard/*"))


def flat(value):
    return torch.full((3, 8, 8), value, dtype=torch.uint8)


def opened(address):
    return Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2])))


def test_images_are_the_latest_that_are_whole_and_need_no_torch():
    file = log_images(write("a"), *((step, "seen", [flat(step)]) for step in (1, 2, 3)))
    file.write_bytes(file.read_bytes()[:-9])
    ((caption, address),) = drawn()["Images"].pictures
    assert caption == "seen/0, step 3, runs/a" and opened(address).getpixel((0, 0)) == (2, 2, 2)
    code = """
import sys
from runner.report import leaderboard, panels, runs
assert panels.panels(leaderboard.Leaderboard(runs.find_runs(["runs"]))) and "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_images_that_runs_have_in_common_are_shown_for_the_best_alone():
    for job in range(2):
        log_images(write(job, job / 10), (0, "inputs", [flat(index) for index in range(8)]))
    assert [caption for caption, _ in drawn()["Images"].pictures] == [f"inputs/{i}, step 0, runs/1" for i in range(6)]


def test_images_are_bounded_in_number_and_size_and_come_from_the_best():
    noise = torch.randint(256, (3, 700, 700), dtype=torch.uint8)
    for job in range(6):
        many = (0, "many", [flat(10 * job + index) for index in range(8)])
        log_images(write(job, job / 10), many, *[(0, "large", [noise])] * (job > 3))
    pictures = dict(drawn()["Images"].pictures)
    assert len(pictures) == 24 and {caption[-1] for caption in pictures} == set("5432")
    assert [caption for caption in pictures if "large" in caption] == ["large/0, step 1, runs/5"]
    assert max(map(len, pictures.values())) < 200_100 and opened(pictures["large/0, step 1, runs/5"]).width <= 640


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_on_a_phone_labels_fit_and_users_text_stays_text():
    from playwright.sync_api import sync_playwright
    from plotly.offline import get_plotlyjs

    pruned_search(HOSTILE)
    layers = [LAYERS[0] | {"names": [HOSTILE, *["encoder.layers.[0-11].attention"] * 3]}, LAYERS[1]]
    write("<i>b", stages=STAGES, frozen=layers, parent={"directory": "runs/8", "step": 9, "overrides": [HOSTILE]})
    figures = [panel.figure for panel in drawn().values()]
    assert len(figures) == 5 and "<a" not in json.dumps(figures) and "<i>" not in json.dumps(figures)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True, viewport={"width": 390, "height": 800})
        page.add_script_tag(content=get_plotlyjs())
        plot = "f => Plotly.newPlot(document.body.appendChild(document.createElement('div')), f)"
        page.evaluate(f"all => Promise.all(all.map({plot})).then(() => null)", figures)
        texts = page.locator(".annotation-text")
        assert sum(HOSTILE in text for text in texts.all_text_contents()) >= 4
        boxes = texts.evaluate_all("all => all.map(text => text.getBoundingClientRect().toJSON())")
        assert all(box["left"] >= 0 and box["right"] <= 390 for box in boxes)

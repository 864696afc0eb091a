import json
import random
import re
import shutil
import struct
from itertools import combinations
from pathlib import Path

import pytest

from runner.report.axes import number_axis
from runner.report.figures import figures, thinned
from runner.report.leaderboard import Leaderboard
from runner.report.page import render
from runner.report.runs import find_runs
from tests.support import spikes

HOSTILE = "</script><script>window.ran=1</script><b>x</b>"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
LAPTOP = {"viewport": {"width": 1366, "height": 768}}


def board():
    return Leaderboard(find_runs(["runs"]))


def traces(title):
    return next(f["data"] for f in figures(board())["Curves"] if f["layout"]["title"]["text"] == title)


def log(folder, name, points):
    lines = (json.dumps({"iter": step, name: value}) + "\n" for step, value in points)
    Path("runs", folder, "metrics.jsonl").write_text("".join(lines))


def test_thinning_keeps_the_ends_and_a_spike():
    points = [(step, 99.0 if step == 31_337 else 1 / (step + 1)) for step in range(100_000)]
    kept = thinned(points)
    assert len(kept) <= 502 and {points[0], points[31_337], points[-1]} <= set(kept) and kept == sorted(kept)


def test_a_mean_is_of_the_ranked_runs_even_where_they_log_at_other_steps(store):
    for seed, status in enumerate(["finished", "finished", "diverged"]):
        store(f"{seed}", [0.5 + seed / 10], seed=seed, status=status)
    log("0", "loss", [(0, 4), (4, 0)])
    log("1", "loss", [(0, 2), (2, 1), (4, 1), (6, 0.25)])
    log("2", "loss", [(0, 9), (2, 9)])
    parts = {trace["meta"]["part"]: trace for trace in traces("loss")}
    assert (parts["mean"]["x"], parts["mean"]["y"]) == ([0, 2, 4, 6], [3, 1.5, 0.5, 0.25])
    assert parts["band"]["y"] == [2, 1, 0, 0.25, 0.25, 1, 2, 4]
    assert parts["run"]["hovertext"].endswith("runs/2, seed 2, diverged")


def test_runs_that_blew_up_set_no_axis_even_if_most_did_and_they_finished(store):
    for number, peak in enumerate([2, 3, 1e6, 1e7, 1e8]):
        store(f"{number}", [0.9 - number / 10], width=number)
        log(f"{number}", "loss", [(0, 2), (1, peak)])
    assert [trace["meta"]["row"] for trace in traces("loss") if not trace["meta"]["wild"]] == [1, 0]


def test_a_long_run_has_few_peaks_and_among_others_a_huge_one_sets_no_axis(store):
    for width in (1, 2):
        store(f"{width}", [0.5 / width], width=width)
    losses = [1e6 if step == 31_337 else float("nan") if step > 99_000 else 1.0 for step in range(100_000)]
    Path("runs/1/losses.bin").write_bytes(struct.pack("<100000d", *losses))
    dots = {trace["meta"]["wild"]: trace for trace in traces("loss") if trace["meta"]["part"] == "peaks"}
    assert (dots[True]["x"], dots[True]["y"]) == ([31_337], [1e6]) and dots[False]["y"] == [1] * 99


def test_an_axis_is_logarithmic_only_for_values_that_are_spread_so():
    draws = [random.Random(seed).random() for seed in range(30)]
    for linear in ([10, 20, 30, 40, 50, 100], [0.01, 0.25, 0.5], [0, 0.01, 1], [3], [draw / 2 for draw in draws]):
        assert number_axis(linear)["type"] == "linear"
    for logarithmic in ([0.001, 0.01, 0.1], [16, 32, 64, 128, 256], [10 ** (-3 * draw) for draw in draws]):
        assert number_axis(logarithmic)["type"] == "log"
    assert number_axis([0.001, 0.003, 0.01, 0.4], is_log=False)["type"] == "linear"  # A search has closed in on 0.


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, cli):
    """Open the report on runs/, which must raise no error and ask for nothing but files."""
    problems, requests, pages = [], [], []

    def open_page(screen):
        cli("report", "runs", "-o", "page.html")
        page = browser.new_page(offline=True, **screen)
        pages.append(page)
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("page.html").absolute().as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == [] and {url for url in requests if not url.startswith("blob:")} == {requests[0]}


@pytest.fixture
def sweep(store):
    """Fifteen settings of six keys: twelve ranked, the best with two seeds, and three that have no rank."""

    def keys(number):
        return {
            "width": [10, 9, 100][number % 3],
            "name": HOSTILE if number == 1 else f"a_rather_long_name_{number % 4}",
            "learning_rate": 0.00123456789 * 1.5**number,
            "weight_decay": [0, 1e-5, 1e-4, 0.1][number % 4],
            "label_smoothing": 0.0123456789 * (number + 1),
            "hidden_features": 100_000 + number,
        }

    for number in range(12):
        store(f"{number}", [0.5 - number / 50, 0.7, 0.9 - number / 81], **keys(number))
    store("again", [0.6, 0.8, 0.96], seed=7, **keys(0))
    store("x", [0.2, -1e9], status="diverged", **keys(12))
    store("y", [0.2], status="failed", error=HOSTILE, **keys(13))
    store("z", [0.3], status="pruned", **keys(14))


def drawn(page):
    return page.evaluate("document.querySelector('.figure').data.map(({meta}) => [meta.row, meta.part])")


def height(page):
    return page.evaluate("document.querySelector('.figure')._fullLayout.yaxis.range")


def assert_legible(page):
    broken = """cells => cells.filter(cell => {
        const range = document.createRange();
        range.selectNodeContents(cell);
        return cell.textContent && !isNaN(cell.textContent) && range.getClientRects().length > 1;
    }).map(cell => cell.textContent)"""
    assert page.locator("td").evaluate_all(broken) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    level = """plots => plots.map(plot => [...plot.querySelectorAll('.xtick text, .ytick text')]
        .filter(tick => !/rotate\\([1-9]/.test(tick.getAttribute('transform')))
        .map(tick => tick.getBoundingClientRect().toJSON()))"""
    for boxes in page.locator(".figure").evaluate_all(level):
        for a, b in combinations(boxes, 2):
            assert (
                a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
            )


def test_on_a_laptop(sweep, visit):
    page = visit(LAPTOP)
    assert page.locator(".gtitle").all_text_contents()[:5] == ["val/accuracy", "loss", "lr", "val/loss", "val/accuracy"]
    assert all(HOSTILE in page.locator(table).inner_text() for table in ("#leaderboard", "#failures"))
    assert "</script…><b>x</b>" in page.locator(".xtick").all_text_contents() and page.evaluate("window.ran") is None

    buttons = page.locator(".modebar-btn").evaluate_all("all => all.map(button => button.dataset.title.split(' ')[0])")
    assert set(buttons) == {"Download", "Zoom", "Pan", "Autoscale", "Reset"} and page.locator("a[href]").count() == 0
    assert page.evaluate("fetch('data:,x').then(() => 'allowed', () => 'refused')") == "refused"
    with page.expect_download():
        page.locator(".modebar-btn").first.dispatch_event("click")

    rows = page.locator("#leaderboard tbody tr:visible")
    assert rows.count() == 12
    page.get_by_role("button", name="Show all 15").click()
    assert rows.count() == 15 and page.locator(".sideways:visible").count() == 0
    assert page.locator(".rank").all_text_contents() == [*map(str, range(1, 13)), *["\N{EN DASH}"] * 3]
    assert page.locator(".mark").all_text_contents() == ["pruned", "diverged", "failed"]
    assert page.locator(".mark.broken").count() == 2 and "pruned" not in page.locator("#failures").inner_text()
    assert page.locator(".runs summary").inner_text() == "runs/again +1"
    assert_legible(page)

    assert drawn(page)[0] == [0, "band"] and drawn(page)[-1] == [0, "mean"] and len(drawn(page)) == 16
    assert 0.2 < height(page)[0] < height(page)[1] < 1.1 and page.locator(".clipped").first.is_visible()
    page.locator(".only").nth(13).click()
    assert drawn(page) == [[13, "run"]] and height(page)[0] < -1e9 and page.locator(".clipped").first.is_hidden()
    page.get_by_role("button", name="none", exact=True).click()
    assert drawn(page) == []
    page.get_by_role("button", name="all", exact=True).click()
    assert len(drawn(page)) == 16
    page.locator(".only").first.click()
    page.get_by_label("each run").check()
    assert drawn(page) == [[0, "repeat"], [0, "repeat"], [0, "mean"]]
    page.locator(".figure").first.locator(".trace").nth(1).locator(".point").nth(1).hover(force=True)
    assert "runs/again, seed 7" in page.locator(".hovertext").text_content()

    page.get_by_role("button", name="width").click()
    assert page.locator("#leaderboard td:nth-child(5)").all_text_contents() == ["9"] * 5 + ["10"] * 5 + ["100"] * 5
    page.locator("input[value='1']").check()
    page.goto("about:blank")
    page.go_back()
    assert page.locator("input.row:checked").evaluate_all("all => all.map(box => box.value)") == ["0", "1"]
    assert drawn(page) == [[1, "run"], [0, "repeat"], [0, "repeat"], [0, "mean"]]


def test_a_spike_between_log_lines_is_drawn_at_its_own_step(train, visit):
    """The poisoned sample is in the batch of step 1234 // 12, and the smoothed loss shows nothing of it."""
    Path("runs").mkdir()
    train(*spikes.poisoned(1800, at=1234), "loader.shuffle=false").rename("runs/spike")
    page = visit(LAPTOP)
    chart = page.locator(".figure", has=page.locator(".gtitle", has_text=re.compile("^loss$")))
    dots, line = chart.evaluate("plot => plot.data")
    loss, step = max(zip(dots["y"], dots["x"], strict=True))
    assert step == 102 and step not in line["x"] and loss > 2 * max(line["y"])
    assert chart.evaluate("plot => plot._fullLayout.yaxis.range[1]") > loss
    chart.locator(".trace").first.locator(".point").nth(dots["x"].index(step)).hover(force=True)
    assert "step 102: its own loss is" in page.locator(".hovertext").text_content()
    page.get_by_label("peaks").uncheck()
    assert chart.evaluate("plot => plot.data.map(({meta}) => meta.part)") == ["run"]


def test_on_a_phone(sweep, visit):
    page = visit(PHONE)
    assert_legible(page)
    assert page.locator(".sideways").first.is_visible()
    page.locator(".figure").first.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    before, finger = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for kind, y in [("touchStart", 420), ("touchMove", 380), ("touchMove", 320), ("touchMove", 260)]:
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}]})
    finger.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"() => scrollY > {before} + 50")


def test_one_run_is_not_worded_as_a_sweep(store, visit):
    store("a", [0.1, 0.9], width=10)
    page = visit(LAPTOP)
    words = page.locator("body").inner_text()
    assert page.title() == page.locator("h1").inner_text() == "runs/a" and len(drawn(page)) == 1
    assert "val/accuracy (higher is better): 0.9" in words
    assert not any(word in words.lower() for word in ("rank", "setting", "all runs", "only this", "#1"))


def test_runs_that_left_nothing_to_draw_still_make_a_page(store):
    store("a", [0.1], status="paused")
    Path("runs/a/metrics.jsonl").unlink()
    Path("runs/b").mkdir()
    Path("runs/b/run.json").write_text("{")
    assert ">paused</span>" in (page := render(board())) and ">unreadable</span>" in page

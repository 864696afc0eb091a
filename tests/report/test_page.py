import json
import random
import re
import shutil
import struct
from itertools import combinations
from pathlib import Path

import pytest

from runner.report.axes import number_axis
from runner.report.curves import Across
from runner.report.figures import figures, thinned
from runner.report.leaderboard import Leaderboard
from runner.report.page import render
from runner.report.runs import find_runs
from tests.report.test_panels import write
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
    assert (parts["mean"]["x"], parts["mean"]["y"]) == ([1, 3, 5, 7], [3, 1.5, 0.5, 0.25])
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
    assert (dots[True]["x"], dots[True]["y"]) == ([31_338], [1e6]) and dots[False]["y"] == [1] * 99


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

    def open_page(screen, *arguments):
        cli("report", *(arguments or ["runs"]), "-o", "page.html")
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
    assert page.locator(".mark").all_text_contents() == ["pruned at step 0 with 0.3", "diverged", "failed"]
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
    assert step == 103 and step not in line["x"] and loss > 2 * max(line["y"])
    assert chart.evaluate("plot => plot._fullLayout.yaxis.range[1]") > loss
    chart.locator(".trace").first.locator(".point").nth(dots["x"].index(step)).hover(force=True)
    assert re.match("step 103: its own loss is .*replay RUN --step 102", page.locator(".hovertext").text_content())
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
    assert ">paused at step 0 with 0.1</span>" in (page := render(board())) and ">unreadable</span>" in page


def chart_of(page, title):
    return page.locator(".figure", has=page.locator(".gtitle", has_text=re.compile(f"^{title}$"))).first


def label_at(page, chart, x, y, expected):
    """Put the mouse at these values, and wait for a label that has `expected`."""
    chart.scroll_into_view_if_needed()
    place = """(plot, [x, y]) => {
        const {left, top} = plot.querySelector('.nsewdrag').getBoundingClientRect();
        return [left + plot._fullLayout.xaxis.d2p(x), top + plot._fullLayout.yaxis.d2p(y)];
    }"""
    page.mouse.move(*chart.evaluate(place, [x, y]))
    return chart.locator(".hovertext", has_text=expected).text_content(timeout=30_000)


def test_charts_follow_the_ticks_through_a_resize_and_a_reset(store, visit):
    store("a", [0.8, 0.9], width=1)
    store("b", [0.1, 0.2], width=2)
    log("b", "val/accuracy", [(0, 0.1), (1, 0.2)])
    page = visit(LAPTOP)
    chart, sizes = page.locator(".figure").first, "all => all.map(plot => plot.querySelector('svg').clientHeight)"
    page.locator("input.row").first.uncheck()
    ticked, wide = height(page), chart.evaluate("plot => plot._fullLayout.width")
    page.set_viewport_size({"width": 700, "height": 768})
    page.wait_for_function(f"() => [...document.querySelectorAll('.figure')].every(p => p._fullLayout.width > {wide})")
    assert set(page.locator(".figure").evaluate_all(sizes)) == {300}
    assert {plot.bounding_box()["height"] for plot in page.locator(".figure").all()} == {300}

    chart.evaluate("plot => Plotly.relayout(plot, {'yaxis.range': [5, 6]}).then(() => null)")
    chart.locator(".modebar-btn[data-title^=Reset]").dispatch_event("click")
    page.wait_for_function("() => document.querySelector('.figure')._fullLayout.yaxis.range[0] < 5")
    assert height(page) == pytest.approx(ticked, abs=0.01) and ticked[1] < 0.3

    empty = chart_of(page, "loss")
    assert empty.locator(".annotation-text").text_content() == "No ticked row has this curve."
    assert empty.locator(".xtick, .ytick").count() == 0
    page.get_by_role("button", name="none", exact=True).click()
    assert chart.locator(".annotation-text").text_content() == "Tick a row to see its curve."
    page.get_by_role("button", name="all", exact=True).click()
    assert page.locator(".annotation-text").count() == 0 and empty.locator(".xtick").count() > 1


def test_a_hover_names_the_line_under_the_mouse_and_the_runs_that_reached_the_step(store, visit):
    for seed in range(3):
        store(f"{seed}", [0.9], seed=seed, width=1)
        log(f"{seed}", "loss", [(0, 2), (99, 2), (199, 2)][: 3 if seed else 2])
    store("other", [0.5], width=2)
    log("other", "loss", [(0, 0), (39, 1.9), (199, 0)])
    page = visit(LAPTOP)
    chart = chart_of(page, "loss")
    assert label_at(page, chart, 40, 2, "mean").startswith("step 1: 2, the mean of 3 runs")  # not runs/other's point
    assert label_at(page, chart, 160, 2, "step 200").startswith("step 200: 2, the mean of 2 of 3 runs")
    assert label_at(page, chart, 80, 1.425, "runs/other").startswith("step 40: 1.9")


@pytest.fixture
def search_and_grid():
    """Two of a search's fourteen trials pass the first rung, and one the second. The grid has another key."""
    for job in range(14):
        end = {"status": "pruned", "step": 45 if job < 12 else 60} if job < 13 else {}
        write(f"search/{job}", job / 20, {"lr": (job + 1) / 100, "drop": job % 2}, **end)
    for job in range(3):
        write(f"grid/{job}", 0.3 + job / 10, {"lr": 0.5, "drop": 0, "depth": job + 1})
    first = {"rung": 0, "scores": {str(job): job / 20 for job in range(14)}, "survivors": ["13", "12"]}
    second = {"rung": 1, "scores": {"12": 0.6, "13": 0.65}, "survivors": ["13"]}
    search = {"judgements": [first, second], "search": {"space": {"model.lr": {"low": 0, "high": 1}}}}
    for name, jobs, more in (("search", 14, search), ("grid", 3, {})):
        record = {"format": 3, "jobs": list(map(str, range(jobs))), **more}
        Path("runs", name, "sweep.json").write_text(json.dumps(record))


def test_a_search_beside_a_grid_keeps_its_trials_with_the_tables_names_and_steps(search_and_grid, visit):
    page = visit(LAPTOP)
    trials = page.locator(".panel", has_text="The search's trials in runs/search").locator(".figure")
    names = trials.evaluate("plot => plot.data.filter(t => t.hovertext).map(t => t.hovertext.split('<br>')[0])")
    assert names == [f"runs/search/{job}" for job in range(14)] and "depth" not in trials.text_content()
    assert set(names) < set(page.locator("td.runs").all_text_contents())
    assert (
        "14 settings by val/accuracy at rung 1" in page.locator(".panel", has_text="in runs/search").first.inner_text()
    )

    row = page.locator("#leaderboard tr", has_text="runs/search/11")
    assert row.locator(".mark").inner_text() == "pruned at step 45 with 0.55"
    ends = chart_of(page, "loss").evaluate("plot => plot.data.map(({hovertext, x}) => [hovertext, x.at(-1)])")
    assert [end for words, end in ends if "runs/search/11," in words] == [45]

    assert row.locator("td").all_text_contents().count("-") == 1
    hovers = page.locator(".figure").evaluate_all("all => all.flatMap(plot => plot.data.map(t => `${t.hovertext}`))")
    assert not any(
        "null" in words
        for words in hovers + page.locator("#leaderboard td, details:has(th) td, text").all_text_contents()
    )
    depth = page.locator(".figure", has=page.locator(".xtitle", has_text="model.depth"))
    assert depth.evaluate("plot => plot.data[0].x") == [1, 2, 3]


def test_one_pruned_job_alone_has_the_counts_of_its_sweep(search_and_grid, visit):
    words = visit(LAPTOP, "runs/search/12").locator("body").inner_text()
    assert "Rung 1: 2 of 14 went on. Rung 2: 1 of 2 went on. This report has 1 of those 14 settings." in words
    assert "pruned at step 60" in words


def test_where_chooses_the_runs_and_tags_and_notes_stay_text(store, visit, cli):
    for name, width, seed in (("a", 1, 0), ("b", 1, 1), ("c", 2, 0), ("d", 3, 0)):
        store(name, [0.9 / width], seed=seed, width=width)
    cli("tag", "runs/a", "keep", "--note", HOSTILE)
    page = visit(LAPTOP, "runs", "--where", "model.width<3")
    assert page.locator("h1").inner_text() == "3 runs, 2 settings" and page.evaluate("window.ran") is None
    assert page.locator("#leaderboard tbody tr").first.locator("td").all_inner_texts()[-3:-1] == [
        "keep (1 of 2)",
        HOSTILE,
    ]
    cli("report", "runs", "--where", "tag=keep")
    assert "Tags: keep</p>" in Path("runs/report.html").read_text()


def test_a_ladder_is_drawn_against_flops_and_a_run_that_cannot_say_is_named(train, store, visit, cli):
    Path("runs").mkdir()
    for name, steps in (("short", 2), ("long", 25)):
        train(f"trainer.max_steps={steps}").rename(f"runs/{name}")
    store("old", [0.1])
    Path("runs/old/run.json").write_text(Path("runs/old/run.json").read_text().replace('"total_steps"', '"other"'))
    page = visit(LAPTOP, "runs", "--x", "flops", "--metric", "val/accuracy")
    chart, sample = chart_of(page, "loss"), 2 * (2 * 16 * 8) + 3 * (2 * 8 * 3)
    ends = chart.evaluate(
        "plot => plot.data.filter(({meta}) => meta.part == 'run').map(({x, y}) => [x.at(-1), y.at(-1)])"
    )
    assert sorted(x for x, _ in ends) == [24 * sample, 250 * sample]
    assert chart.locator(".xtitle").text_content() == "FLOPs" and chart.evaluate("p => p.layout.xaxis.type") == "log"
    assert label_at(page, chart, *max(ends), "step 25").startswith("1.64e+5 FLOPs, step 25: ")
    finals = page.locator(".figures").nth(1).locator(".figure").first.evaluate("plot => plot.data.flatMap(({x}) => x)")
    assert sorted(finals) == [24 * sample, 250 * sample]
    page.get_by_role("button", name="only this").first.click()
    assert chart_of(page, "val/accuracy").locator(".xtick").count() > 1
    assert "No FLOPs for runs/old: it has taken no steps." in page.locator(".doubt").all_inner_texts()
    assert "no fixed number of tokens" in cli("report", "runs/long", "--x", "tokens", code=2).err


def test_repeats_are_averaged_step_by_step_and_drawn_at_their_mean_time(store):
    for seed, pace in enumerate([1, 3]):
        store(f"{seed}", [0.5], seed=seed)
        lines = [{"iter": step, "loss": pace, "eta": "", "run_seconds": pace * (step + 1)} for step in (0, 9)]
        lines += [{"iter": step, "val/accuracy": 0.5} for step in (4, 19)]
        Path("runs", f"{seed}", "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    across = Across("seconds")
    score, loss = (figure["data"][-1] for figure in figures(board(), across)["Curves"])
    assert (loss["x"], loss["y"], score["x"]) == ([2, 20], [2, 2], [10])
    assert across.notes() == ["No seconds for runs/0 and 1 more: it has recorded no time after step 10."]

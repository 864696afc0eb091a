import shutil
from pathlib import Path

import pytest

from runner.report.figures import thinned

HOSTILE = "</script><script>window.ran=1</script><b>x</b>"


def test_thinning_keeps_the_ends_and_a_spike():
    points = [(step, 99.0 if step == 31_337 else 1 / (step + 1)) for step in range(100_000)]
    kept = thinned(points)
    assert len(kept) <= 502 and {points[0], points[31_337], points[-1]} <= set(kept) and kept == sorted(kept)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_works_offline_in_a_browser_and_text_stays_text(cli, store):
    from playwright.sync_api import sync_playwright

    store("a", [0.1, 0.9], width=10, name=HOSTILE)
    store("b", [0.2, 0.8], width=9, name="plain")
    store("c", [0.2], width=100, name="plain", status="failed", error=HOSTILE)
    cli("report", "runs", "-o", "page.html")
    address, problems, requests = Path("page.html").absolute().as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        titles = page.locator(".gtitle").all_text_contents()
        assert titles == [
            "val/accuracy",
            "loss",
            "lr",
            "val/loss",
            "val/accuracy",
            "val/accuracy",
            "trainable parameters",
        ]
        assert HOSTILE in page.locator(".xtick").all_text_contents()
        assert all(HOSTILE in page.locator(table).inner_text() for table in ("#leaderboard", "#failures"))

        page.get_by_role("button", name="model.width").click()
        assert page.locator("#leaderboard td:nth-child(2)").all_text_contents() == ["9", "10", "100"]
        lines = page.locator(".figure").first.locator(".scatterlayer .trace")
        assert lines.count() == 3
        page.locator("input").first.uncheck()
        assert lines.count() == 2 and page.evaluate("window.ran") is None
    assert problems == [] and requests == [address]

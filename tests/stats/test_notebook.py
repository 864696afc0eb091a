import subprocess
import sys

import nbformat
from nbclient import NotebookClient

CELL = """
import time
from runner.stats.notebook import NotebookBar, in_notebook
assert in_notebook()
bar = NotebookBar(5, 2000)
began = time.monotonic()
for step in range(6, 2001):
    bar.values.update({"iter": step, "loss": 1 / step, "val/<img src=x>": 0.25, "gap": None})
    bar.advance(step)
seconds = time.monotonic() - began
bar.close()
seconds
"""


def test_a_kernel_shows_one_bar_that_ends_with_the_values(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    updates = []

    class Client(NotebookClient):
        def process_message(self, message, *rest):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/plain"])
            return super().process_message(message, *rest)

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    bar, seconds = (output.data for output in Client(notebook, timeout=120).execute().cells[0].outputs)
    assert updates[0].startswith("6/2000") and len(updates) <= 2 + 2 * float(seconds["text/plain"])
    page = bar["text/html"]
    assert '<progress value="2000" max="2000">' in page and "after 2000 steps" in page and "0.0005" in page
    assert "val/&lt;img src=x&gt;" in page and "<img" not in page and "val/<img src=x>" in bar["text/plain"]


def test_a_script_and_a_terminals_ipython_are_no_notebook(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    script = """
import sys
from runner.stats.notebook import in_notebook
print(in_notebook(), "IPython" in sys.modules)
from IPython import InteractiveShell
InteractiveShell.instance()
print(in_notebook())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False"] * 3

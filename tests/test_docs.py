"""Each page's fenced examples run from top to bottom in one directory. A block with a title is a file."""

import os
import re
import shlex
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.runs import ROOT, record

FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/README.md"]
RUNNABLE = [page for page in PAGES if {"sh", "python"} & {kind for kind, _ in FENCE.findall(page.read_text())}]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, spawn):
    names, printed = {"__name__": "example"}, ""
    for kind, text in FENCE.findall(page.read_text()):
        if title := re.search(r'title="(.+)"', kind):
            Path(title[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(title[1]).write_text(text)
        elif kind == "python":
            exec(compile(text, str(page), "exec"), names)
        elif kind == "sh":
            printed = ""
            for program, *arguments in map(shlex.split, text.replace("\\\n", "").splitlines()):
                if program == "cd":
                    os.chdir(*arguments)
                    continue
                assert program == "runner"
                command = spawn(*arguments)
                command.wait(0)
                printed += command.output
        elif kind == "text":  # The output of the commands before it. Its numbers depend on the machine.
            for piece in re.split(r"\.\.\.|\n", text):
                assert without_numbers(piece) in without_numbers(printed)


def without_numbers(text):
    return " ".join(re.sub(r"\d[\d.,e-]*", "0", text).split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


INTERRUPTED = """
import os, signal

class Interrupt:
    def after_step(self, run):
        if run.step == 7:
            os.kill(os.getpid(), signal.SIGINT)  # as Jupyter's button does

try:
    runner.train(**objects, callbacks=[Interrupt()], directory="stopped")
except KeyboardInterrupt:
    print("interrupted")
"""


def test_the_notebook_runs_in_a_kernel_that_can_be_interrupted(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    two_ranks = 'runner.train("launcher.nproc=2", "trainer.epochs=1", **objects, directory="two");'
    notebook.cells += [nbformat.v4.new_code_cell(source) for source in (INTERRUPTED, two_ranks)]
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    trained, drawn, predicted, stopped, ranks = (str(cell.outputs) for cell in notebook.cells[3:] if "outputs" in cell)
    assert "<progress" in trained and "json_stats" not in trained and "image/png" in drawn
    assert re.findall(r"'class\\?': (\d)", predicted) == ["0", "1"]
    assert "runner.resume(" in stopped and (record("stopped")["status"], record("stopped")["step"]) == (
        "interrupted",
        7,
    )
    assert "2 x cpu" in ranks and record("two")["status"] == "finished"

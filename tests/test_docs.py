"""Each page's fenced examples run from top to bottom in one directory. docs/reference/testing.md has the rules."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.doc_files import FILES
from tests.support.runs import ROOT, record

FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
BLOCK = re.compile(rf"{FENCE.pattern}|^<!-- (files|quick|exit):(.*?)-->$", FENCE.flags)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), ROOT / "examples/README.md"]
RUNNABLE = [page for page in PAGES if {"sh", "python"} & {kind for kind, _ in FENCE.findall(page.read_text())}]
PROGRAMS = {"python": [sys.executable], "torchrun": [sys.executable, "-m", "torch.distributed.run"]}
NO_OVERRIDES = ("init", "help", "resume", "branch", "eval", "predict", "export", "status", "compare", "report")
NO_OVERRIDES += ("replay", "verify", "diff", "clean")


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_the_examples_of_a_page_run(page, spawn, capsys):
    names, printed, quick, code = {"__name__": "example"}, "", [], 0
    for kind, text, setting, value in BLOCK.findall(page.read_text()):
        if setting == "files":
            for name in value.split():
                FILES[name]()
        elif setting:
            quick, code = (shlex.split(value), code) if setting == "quick" else (quick, int(value))
        elif title := re.search(r'title="(.+)"', kind):
            Path(title[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(title[1]).write_text(text)
        elif kind == "python":
            capsys.readouterr()
            exec(compile(text, str(page), "exec"), names)
            printed = "".join(capsys.readouterr())
        elif kind == "sh":
            *first, last = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
            printed = "".join(
                [*(output_of(line, quick, 0, spawn) for line in first), output_of(last, quick, code, spawn)]
            )
            code = 0
        elif kind == "text":  # The output of the block before it. Its numbers depend on the machine.
            for piece in re.split(r"\.\.\.|\n", text):
                assert without_numbers(piece) in without_numbers(printed), f"{piece}\nis not in\n{printed}"
        if kind in ("sh", "python") and os.environ.get("DOCS_SHOW"):
            with capsys.disabled():
                print(f"\n>>> {text}{printed}")


def output_of(line, quick, code, spawn):
    program, *arguments = line
    if program == "cd":
        os.chdir(*arguments)
        return ""
    if program == "runner":
        command = spawn(*arguments, *([] if arguments and arguments[0] in NO_OVERRIDES else quick))
        command.wait(code)
        return command.output
    arguments += quick if "runner" in arguments else []
    done = subprocess.run([*PROGRAMS[program], *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def without_numbers(text):
    return " ".join(re.sub(r"\d[\d.,e-]*", "0", text).split())


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/guides/*.md")), ids=name_of)
def test_a_guide_has_no_command_that_the_tests_leave_out(page):
    kinds = [kind for kind, _ in FENCE.findall(page.read_text())]
    assert page in RUNNABLE
    assert all(kind in ("sh", "python", "text") or "title=" in kind for kind in kinds)
    assert not re.search(r"\n\n    (runner|python|torchrun) ", FENCE.sub("", page.read_text()))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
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

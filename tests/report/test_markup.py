import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from scipy import stats

from runner.report.noise import margin

AWKWARD = [
    "[a]_b_ *c* `d` <b>e</b> &amp; ~~f~~ $g$ | \\| h\\",
    r"*\input{none} 100% #1 ^ \\ \end{tabular}",
    "a--b \"c\" ''d'' ?` ,, http://x.y @z",
    "Größe ą þ « αβ≤ 日本語 Ж 🙂 ±",
    "weight_decay",
]


@pytest.fixture
def study(store):
    for width, values in {1: [0.5, 0.6, 0.8], 2: [0.9, 0.92], 3: [0.7]}.items():
        for seed, value in enumerate(values):
            store(f"{width}-{seed}", [value], seed=seed, width=width)
    store("4", [0.99], width=4, status="diverged", error="nan")


@pytest.fixture
def awkward(store, cli):
    for number, name in enumerate(AWKWARD):
        store(str(number), [0.9 - number / 10], **{"a_|%": name})
    cli("tag", "runs/0", AWKWARD[1], "--note", f"{AWKWARD[0]}\n\n\x1b")


def rendered(markdown):
    """The cells as a reader sees them. Markup other than bold is an error."""
    table = []
    for token in MarkdownIt().enable(["table", "strikethrough"]).parse(markdown):
        if token.type == "tr_open":
            table.append([])
        elif token.type == "inline":
            assert {child.type for child in token.children} <= {"text", "strong_open", "strong_close"}
            table[-1].append("".join(c.content if c.type == "text" else "!" for c in token.children))
    return table


def half_width(values):
    low, high = stats.t.interval(0.95, len(values) - 1, scale=stats.sem(values))
    return (high - low) / 2


@pytest.mark.parametrize("count", [2, 3, 5, 30, 500])
def test_the_interval_is_scipys(count):
    draw = random.Random(count)
    values = [draw.gauss(3, 2) for _ in range(count)]
    assert margin(values) == pytest.approx(half_width(values), rel=1e-5)


def test_the_table_has_means_intervals_counts_and_the_best_in_bold(study, cli):
    first, last = (f"{half_width(values):.4f}" for values in ([0.9, 0.92], [0.5, 0.6, 0.8]))
    result = cli("compare", "runs", "--markdown")
    assert rendered(result.out) == [
        ["model.width", "val/accuracy (mean ± 95% CI)", "n", "not counted"],
        ["2", f"!0.9100 ± {first}!", "2", ""],
        ["3", "0.7000", "1", ""],
        ["1", f"0.6333 ± {last}", "3", ""],
        ["4", "", "0", "diverged"],
    ]
    assert "runs/4: diverged: nan" in result.err
    latex = cli("compare", "runs", "--latex", "--metric=val/loss").out
    assert re.findall(r"\\textbf\{\\boldmath \$([\d.]+) \\pm", latex) == ["0.09000"]


def test_users_text_stays_text_in_markdown(awkward, cli):
    heading, *rows = rendered(cli("compare", "runs", "--markdown").out)
    assert [heading[0], *(row[0] for row in rows)] == ["model.a_|%", *AWKWARD]
    assert rows[0][-2:] == [AWKWARD[1], AWKWARD[0] + r" \x1b"]


def compiled(table):
    if not shutil.which("pdflatex") or subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("needs pdflatex and booktabs")
    start = r"\documentclass{article}\usepackage{booktabs}\showoutput\begin{document}"
    Path("paper.tex").write_text(f"{start}\n{table}\\end{{document}}\n", encoding="utf-8")
    command = ["pdflatex", "-draftmode", "-interaction=batchmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    code = subprocess.run(command, capture_output=True, timeout=300).returncode
    log = Path("paper.log").read_text(errors="replace")
    assert code == 0, log[-2000:]
    return "".join(re.findall(r"^\.+\\\w+/\S+ (\S)$", log, re.MULTILINE))  # the characters that were set


def test_the_latex_compiles_and_sets_users_text_as_text(awkward, store, cli):
    for seed, value in enumerate([-3e9, -4e9]):
        store(f"far-{seed}", [value], seed=seed)
    letters = compiled(cli("compare", "runs", "--latex").out)
    assert all(part in letters for part in ("input", "100%#1", "tabular", "a--b", "[U+65E5]", "0:9000"))


@pytest.mark.slow
def test_the_latex_compiles_with_any_character(store, cli):
    characters = [chr(code) for code in (*range(0x21, 0x500), *range(0x1E00, 0x2800), *range(0xFB00, 0xFB07))]
    for start in range(0, len(characters), 100):
        store(str(start), [0.5], name=" ".join(characters[start : start + 100]))
    assert "[U+0416]" in compiled(cli("compare", "runs", "--latex").out)


def test_the_table_does_not_depend_on_the_order_of_the_jobs(store, cli):
    jobs = [{"seed": seed, **model} for model in ({"depth": 2}, {"width": 10}, {"width": 9}) for seed in (0, 1)]
    for folder, order in (("forward", jobs), ("backward", jobs[::-1])):
        for number, job in enumerate(order):
            store(f"{folder}/{number}", [0.5 + job["seed"] / 10], **job)
    forward, backward = (cli("compare", f"runs/{folder}", "--markdown").out for folder in ("forward", "backward"))
    assert forward == backward
    assert [row[:2] for row in rendered(forward)[1:]] == [["2", "-"], ["-", "9"], ["-", "10"]]
    assert forward.count("**") == 6  # Tied rows are all the best.

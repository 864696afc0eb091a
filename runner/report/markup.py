"""The leaderboard as a table to paste into Markdown or LaTeX."""

import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runner.report.leaderboard import Leaderboard, config_columns, label_columns
from runner.report.noise import margin
from runner.system.terminal import printable

_DIGITS, _MOST_DIGITS = 4, 6
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
_LATEX = {
    **{character: "\\" + character for character in "{}$&#%_"},
    **{character: f"{{{character}}}" for character in "[*"},  # After \\ they would begin an option.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
# pdfLaTeX knows these, but its default font encoding lacks them.
_T1_SYMBOLS = (
    "DH dh TH th DJ dj NG ng guillemotleft guillemotright guilsinglleft guilsinglright quotesinglbase quotedblbase"
)
_T1 = {
    **{c: rf"\UseTextSymbol{{T1}}{{\{name}}}" for c, name in zip("ÐðÞþĐđŊŋ«»‹›‚„", _T1_SYMBOLS.split(), strict=True)},  # noqa: RUF001
    **{c: rf"\UseTextAccent{{T1}}{{\k}}{{{base}}}" for c, base in zip("ĄąĘęĮįŲųǪǫ˛", "AaEeIiUuOo ", strict=True)},  # noqa: RUF001
}
_MATH = {
    **{c: unicodedata.name(c).split()[-1].lower() for c in "αβγδεζηθικμνξπρστυφχψω"},
    **{c: unicodedata.name(c).split()[-1].title() for c in "ΓΔΘΞΠΣΦΨΩ"},
    **dict(zip("λΛ≤≥≠≈∞", ["lambda", "Lambda", "leq", "geq", "neq", "approx", "infty"], strict=True)),
}


@dataclass
class Score:
    mean: str
    margin: str | None
    is_best: bool = False


def markdown(board: Leaderboard) -> str:
    def score(cell: Score) -> str:
        text = cell.mean + (f" ± {cell.margin}" if cell.margin else "")
        return f"**{text}**" if cell.is_best else text

    columns, are_numbers = _columns(board, lambda text: _MARKDOWN.sub(r"\\\g<0>", text), score)
    padded = []
    for (heading, *cells), is_number in zip(columns, are_numbers, strict=True):
        width = max(3, *map(len, [heading, *cells]))
        rule, pad = ("-" * (width - 1) + ":", str.rjust) if is_number else ("-" * width, str.ljust)
        padded.append([pad(cell, width) for cell in (heading, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def latex(board: Leaderboard) -> str:
    def escaped(text: str) -> str:
        text = "".join(_LATEX.get(character) or _T1.get(character, character) for character in text)
        return re.sub(r"([-,])(?=\1)", r"\1{}", text)  # Two in a row would be joined into another sign.

    def score(cell: Score) -> str:
        text = cell.mean + (rf" \pm {cell.margin}" if cell.margin else "")
        text = re.sub(r"e\+?(-?)0*(\d+)", r"{\\times}10^{\1\2}", text)
        return rf"\textbf{{\boldmath ${text}$}}" if cell.is_best else f"${text}$"

    columns, are_numbers = _columns(board, escaped, score)
    heading, *rows = (" & ".join(line) + r" \\" for line in zip(*columns, strict=True))
    layout = "".join("r" if is_number else "l" for is_number in are_numbers)
    lines = [
        rf"\begin{{tabular}}{{{layout}}}",
        r"\toprule",
        heading,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join([r"% Needs \usepackage{booktabs}", *_stand_ins("".join(lines)), *lines])


def _stand_ins(text: str) -> list[str]:
    """pdfLaTeX stops at a character that it does not know, so give it a symbol or the character's number instead."""
    lines = []
    for character in sorted(c for c in set(text) if not c.isascii() and c != "±"):
        sign = rf"\ensuremath{{\{_MATH[character]}}}" if character in _MATH else f"{{[U+{ord(character):04X}]}}"
        lines.append(rf"\expandafter\providecommand\csname u8:\detokenize{{{character}}}\endcsname{{{sign}}}%")
    return ["% For pdfLaTeX, where the document does not define these characters:", *lines] if lines else []


def _columns(
    board: Leaderboard, escaped: Callable[[str], str], score: Callable[[Score], str]
) -> tuple[list[list[str]], list[bool]]:
    """Each column with its heading first, and whether it holds numbers."""
    rows = board.rows
    ranked = _scores([row.values for row in rows])
    for row, cell in zip(rows, ranked, strict=True):
        if cell:
            cell.is_best = row.mean == rows[0].mean
    scores = [("best " * board.best + board.metric, ranked)]
    scores += [(name, _scores([row.columns[name] for row in rows], name in board.costs)) for name in board.columns]
    numbers: list[tuple[str, Sequence[Score | None]]] = [
        (name + " (mean ± 95% CI)" * any(cell and cell.margin for cell in cells), cells) for name, cells in scores
    ]
    numbers.append(("n", [Score(str(len(row.values)), None) for row in rows]))
    progress = [row.progress for row in rows]
    before, after = config_columns(rows), [("not counted", progress)] * any(progress) + label_columns(rows)

    def words(text: str) -> str:
        return escaped(printable(unicodedata.normalize("NFC", " ".join(text.split()))))

    columns = [
        *([words(name), *map(words, cells)] for name, cells in before),
        *([words(name), *(score(cell) if cell else "" for cell in cells)] for name, cells in numbers),
        *([words(name), *map(words, cells)] for name, cells in after),
    ]
    return columns, [False] * len(before) + [True] * len(numbers) + [False] * len(after)


def _scores(column: list[list[float]], is_cost: bool = False) -> list[Score | None]:
    """With one number of decimals, at which the means that differ still do and no interval looks like zero."""
    pairs = [(statistics.fmean(values), None if is_cost else margin(values)) if values else None for values in column]
    means, margins = {pair[0] for pair in pairs if pair}, [pair[1] for pair in pairs if pair and pair[1]]
    power = math.floor(math.log10(min((abs(mean) for mean in means if mean), default=1)))
    for digits in range(_DIGITS, _MOST_DIGITS + 1):
        decimals = 0 if is_cost and all(mean.is_integer() for mean in means) else max(digits - 1 - power, 0)
        if len({round(mean, decimals) for mean in means}) == len(means) and all(round(m, decimals) for m in margins):
            break

    def score(mean: float, half: float | None) -> Score:
        is_plain = power >= -4 and abs(mean) < 1e7
        of_mean, of_half = (f".{decimals}f",) * 2 if is_plain else (f".{digits - 1}e", ".1e")
        return Score(format(mean, of_mean), None if half is None else format(half, of_half))

    return [pair and score(*pair) for pair in pairs]

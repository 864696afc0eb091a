"""CSV in which text stays text when a spreadsheet opens it."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

# What a spreadsheet would run. A signed number, such as the class name "-1", is harmless.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)(\s*[=+@-]|[\t\r])")


def csv_text(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = []
    for row in (columns, *rows):
        line = io.StringIO()
        csv.writer(line).writerow(map(as_cell, row))  # With its own "\r\n", it quotes cells that hold either.
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def as_cell(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "'" + value if isinstance(value, str) and _FORMULA.match(value) else value

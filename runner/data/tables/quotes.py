"""Telling quotation marks that enclose a cell from those that belong to its text. Many TSV files quote nothing."""

import logging
import re

import polars as pl

from runner.data.tables.sheet import Sheet

log = logging.getLogger(__name__)
_NUMBER = r"-?[0-9][0-9.,]*"


def with_quotes_as_text(data: bytes) -> bytes:
    """A TSV file that quotes nothing, as one that quotes each cell with a quotation mark."""
    return re.sub(rb'(?<![^\t\n])[^\t\n"]*"[^\t\n]*', lambda cell: b'"%s"' % cell[0].replace(b'"', b'""'), data)


def has_merged_rows(data: bytes, sheet: Sheet, width: int) -> bool:
    """Whether the cells of several lines are really rows of a TSV file. Warns where they only may be."""
    texts = [cells for cells in sheet.columns.values() if cells.dtype == pl.String]
    if b'"' not in data or not any(cells.str.contains("\n", literal=True).any() for cells in texts):
        return False
    text, delimiter = data.decode(), sheet.delimiter
    quoted = re.finditer(f'(?<![^{delimiter}\\n]) *"[^"]*(?:""[^"]*)*"(?=([^\\n]*))', text)
    spans = [(text.rfind("\n", 0, cell.start()) + 1, cell.end(1)) for cell in quoted if "\n" in cell[0]]
    lines = [line.split(delimiter) for start, end in spans for line in text[start:end].split("\n") if line.strip()]
    rows = [cells[:width] for cells in lines if len(cells) >= width and not any(cells[width:])]
    if width < 2 or not rows or len(rows) < 0.9 * len(lines):  # A few faulty rows must not hide the others.
        return False
    # Each span has one true row. If more lines than that have a column's usual values, they are rows too.
    is_usual = any(
        _shapes(pl.Series(cells)).is_in(_shapes(sheet.text(name)).implode()).sum() > len(spans)
        for name, cells in zip(sheet.columns, zip(*rows, strict=True), strict=False)
    )
    is_long = len(rows) > 2 * len(spans) and all(map(all, rows))
    if delimiter == "\t" and '""' not in text and (is_usual or is_long):  # Only a program that quotes doubles them.
        return True
    if delimiter == "\t" or is_usual:
        line = text.count("\n", 0, spans[0][0]) + 1
        log.warning(
            f"{sheet.path}, line {line}: a quotation mark joins lines that look like rows into one cell. If they are "
            'rows, enclose each text that has a quotation mark in "...", and double the marks inside it.'
        )
    return False


def _shapes(cells: pl.Series) -> pl.Series:
    """The filled cells, with all numbers alike."""
    cells = cells.str.strip_chars()
    return cells.filter(cells != "").str.replace_all(_NUMBER, "0")

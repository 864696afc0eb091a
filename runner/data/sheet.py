"""A CSV file as spreadsheets save it, read into named columns of text."""

import csv
import io
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from runner.data.text_files import read_text
from runner.errors import ConfigError, suggestion

log = logging.getLogger(__name__)
MAX_MIB = 1024
_DELIMITERS = ",;\t|"
_ROWS_SEARCHED = 100


@dataclass
class Sheet:
    path: Path
    delimiter: str
    columns: dict[str, Sequence[str]]
    rows: list[int]  # each row's number, as a spreadsheet shows it

    def where(self, index: int, column: str) -> str:
        return f'{self.path}, row {self.rows[index]}, column "{column}"'


def read_sheet(path: Path, wanted: Sequence[str], encoding: str | None = None) -> Sheet:
    """The header is the row that has the `wanted` names, which also shows the delimiter. Rows above it are a title."""
    text = read_text(path, MAX_MIB, encoding)
    delimiter, header_row, header = _find_header(text, wanted)
    for name in wanted:
        if name not in header:
            raise ConfigError(f'{path} has no column "{name}". {suggestion(name, filter(None, header))}')
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ConfigError(f'{path}, row {header_row}: two columns are named "{twice[0]}". Rename one.')
    needed = max(index for index, name in enumerate(header) if name) + 1
    numbers, rows = [], []
    number = header_row
    try:
        for number, cells in islice(_rows(text, delimiter, strict=True), header_row, None):
            if not any(cells):
                continue
            if cells[:needed] == header[:needed]:
                raise ConfigError(f"{path}, row {number} repeats the header. Remove it.")
            if len(cells) < needed or any(cells[needed:]):
                at = (
                    f'ends before column "{header[len(cells)]}"'
                    if len(cells) < needed
                    else "has cells past the last column"
                )
                raise ConfigError(
                    f"{path}, row {number} {at}: it has {len(cells)} cells and the header {needed}. "
                    f"Remove a note that is no data, and quote cells that hold {delimiter!r}."
                )
            numbers.append(number)
            rows.append(cells[:needed])
    except csv.Error as error:
        raise ConfigError(f"{path}, row {number + 1}: {error}. Check its quotes.") from error
    if not rows:
        raise ConfigError(f"{path} has no rows under its header.")
    columns = list(zip(header, zip(*rows, strict=True), strict=False))
    for position, (name, values) in enumerate(columns, 1):
        if not name and any(values):
            log.warning(f"{path}: column {position} has no name, and is left out.")
    return Sheet(path, delimiter, {name: values for name, values in columns if name}, numbers)


def _rows(text: str, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    return enumerate(([cell.strip() for cell in cells] for cells in reader), 1)


def _find_header(text: str, wanted: Sequence[str]) -> tuple[str, int, list[str]]:
    best: tuple[tuple[int, int], str, int, list[str]] = ((-1, 0), ",", 0, [])
    for delimiter in _DELIMITERS:
        for number, cells in islice(_rows(text[: csv.field_size_limit()], delimiter), _ROWS_SEARCHED):
            score = (len(set(wanted) & set(cells)), sum(map(bool, cells)))
            if score > best[0]:
                best = score, delimiter, number, cells
    return best[1:]

"""The released `Sheet`: a table of any format as columns of plain text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.errors import require


@dataclass
class Sheet:
    path: Path
    delimiter: str
    columns: dict[str, Sequence[str]]
    rows: list[int]  # each row's number, as a spreadsheet shows it

    def where(self, index: int, column: str) -> str:
        return f'{self.path}, row {self.rows[index]}, column "{column}"'


def read_sheet(path: Path, wanted: Sequence[str], encoding: str | None = None) -> Sheet:
    require("polars", "tables")
    from runner.data.tables import files

    read = files.read_sheet(path, wanted, encoding)
    return Sheet(path, read.delimiter, {name: tuple(read.text(name)) for name in read.columns}, read.rows.tolist())

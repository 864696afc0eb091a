"""Quotation marks in TSV files. The expected cells are those that were written, by hand or by Python's csv module."""

import csv
import random
from pathlib import Path

import pytest

from runner.data.tables.files import read_sheet
from runner.errors import ConfigError

PLAIN = [[f"The soup was {'very ' * n}cold", ("good", "bad")[n % 2]] for n in range(12)]


def write(rows, path="t.tsv", delimiter="\t", **quoting):
    with open(path, "w", newline="") as file:
        if quoting:
            csv.writer(file, delimiter=delimiter, **quoting).writerows(rows)
        else:
            file.writelines(delimiter.join(row) + "\n" for row in rows)
    return Path(path)


def cells(path, header=False):
    sheet = read_sheet(path, ["text"] if header else [], header=header)
    return [list(row) for row in zip(*sheet.columns.values(), strict=True)]


def with_texts(texts):
    return [[texts.get(n, text), label] for n, (text, label) in enumerate(PLAIN)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "texts",
    [
        {3: '"Never again, she said', 9: 'A full 12"'},
        {3: '"Never again', 4: 'A full 12"'},
        {3: '"Fresh" is not the word', 5: '"Wholly quoted"'},
        {0: '"Never closed'},
        {11: '"Never closed'},
        {2: 'A full 12"', 7: 'Only 9"'},
        {2: '"', 7: '"'},
    ],
)
def test_bare_quotes_in_a_tsv_are_text(texts, order):
    rows = [row[::order] for row in with_texts(texts)]
    assert cells(write(rows)) == rows
    assert cells(write([["text", "label"][::order], *rows]), header=True) == rows


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("text", ['"Fresh" is not', '12"', "a\tb", "a\nb", "a\tb\nc", "if a:\n\tb\n\tc", '"a\tgood\nb'])
def test_a_quoted_tsv_is_read_as_it_was_written(text, quoting, order):
    rows = [row[::order] for row in with_texts({4: text})]
    assert cells(write(rows, quoting=quoting)) == rows


def test_random_texts_keep_their_rows():
    draw = random.Random(0)
    for _ in range(60):
        texts = ["".join(draw.choices(['"', "a", "b c", ","], k=4)) for _ in range(3)]
        rows = with_texts(dict(zip(draw.sample(range(12), 3), texts, strict=True)))
        assert cells(write(rows, quoting=csv.QUOTE_MINIMAL)) == rows
        rows = [[text.replace('""', '"a"').replace('""', '"a"'), label] for text, label in rows]
        assert [[text.strip('"'), label] for text, label in cells(write(rows))] == [
            [text.strip('"'), label] for text, label in rows
        ]


def test_rows_of_free_text_alone_are_kept():
    rows = [[text, text.upper()] for text, _ in with_texts({3: '"Never again', 9: 'A full 12"'})]
    assert cells(write(rows)) == rows


def test_a_faulty_row_among_bare_quotes_is_named():
    rows = with_texts({0: '"Never again', 11: 'A full 12"'})
    with pytest.raises(ConfigError, match='row 7 ends before column "label"'):
        cells(write([["text", "label"], *rows[:5], ["no label"], *rows[5:]]), header=True)


def test_a_csv_whose_quotes_join_rows_gets_a_warning(caplog):
    assert len(cells(write(with_texts({3: '"Never again', 9: 'A full 12"'}), "t.csv", ","))) == 6
    assert "t.csv, line 4: a quotation mark joins lines" in caplog.text


def test_tabs_divide_a_file_without_a_header_whatever_commas_its_texts_have():
    rows = [[label, f"{text}, thin, late"] for text, label in PLAIN]
    assert cells(write(rows, "t.txt")) == rows
    assert cells(write([["1", "2"], ["3", "4"]], "t.txt", ",\t")) == [["1", "2"], ["3", "4"]]

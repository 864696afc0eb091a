"""Times of day, codes, names in another letter case, id columns and stray cells."""

import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import torch
from PIL import Image

from runner.data.images.labels import labelled_images
from runner.data.tables.files import read_sheet
from runner.data.tables.table import Rows
from runner.data.text.text_table import TextTable
from runner.errors import ConfigError
from runner.inference.texts import read_texts
from tests.data.tables.test_table_kinds import NOISE, RUN, read
from tests.support.runs import ROOT


def write(name, columns):
    frame, suffix = pl.DataFrame(columns), Path(name).suffix
    writers = {".parquet": frame.write_parquet, ".jsonl": frame.write_ndjson, ".xlsx": frame.write_excel}
    writers.get(suffix, frame.write_csv)(name)
    return Path(name)


@pytest.mark.parametrize("form", ["{:02}.00.00", "{}.30.00", "{:02}.15.30", "{:02}-00-00", "{:02}:00:00", "1.{}.0"])
@pytest.mark.parametrize("dates", ["numbers", "day_first", "text"])
def test_times_of_day_and_versions_are_categories(form, dates):
    cells = [form.format(n % 24) for n in range(60)]
    assert read({"time": cells, "y": NOISE}, dates=dates).columns["time"] == {"categories": sorted({*cells})}


def test_dates_that_could_be_times_stay_dates_and_a_typo_is_named():
    cells = [f"{n % 20 + 1:02}.{n // 20 + 1:02}.24" for n in range(60)]
    assert read({"day": cells, "y": NOISE}).columns["day"]["dates"] == "day_first"
    with pytest.raises(ConfigError, match=r'row 61.*"18.00.24" is not a date'):
        read({"day": [*cells[:59], "18.00.24"], "y": NOISE})


def test_codes_among_numbers_are_left_out_or_are_categories(caplog):
    def tickets(count):
        return [f"{'' if n % count % 4 else 'A/5 '}{2000 + 13 * (n % count)}" for n in range(60)]

    assert list(read({"ticket": tickets(45), "x": NOISE, "y": NOISE}).columns) == ["x"]
    assert '"ticket" has codes' in caplog.text and "left out" in caplog.text
    assert read({"ticket": tickets(12), "y": NOISE}).columns["ticket"] == {"categories": sorted({*tickets(12)})}
    assert 'such as "A/5 2000" among its numbers' in caplog.text


@pytest.mark.parametrize("odd", [["l2"], ["USD 1", "USD 2", "USD 3", "USD 4"], ["unknown"] * 9])
def test_typos_and_amounts_among_numbers_are_still_named(odd):
    with pytest.raises(ConfigError, match=f'row 2, column "x": "{odd[0]}"'):
        read({"x": [*odd, *(str(n % 9) for n in range(60 - len(odd)))], "y": NOISE})


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "xlsx"])
def test_a_name_in_another_letter_case_is_the_same_column(suffix):
    cells = [NOISE, [10, 20] * 30, NOISE[::-1]]
    plain = read(dict(zip(["größe", "zip", "y"], cells, strict=True)), categorical=["zip"])
    path = write(f"n.{suffix}", dict(zip(["GRÖSSE", "Zip", "Y"], cells, strict=True)))
    for other in (read(path=path, categorical=["ZIP"]), read(path=path, split="all", columns=plain.columns)):
        torch.testing.assert_close(other.tensors, plain.tensors, atol=0, rtol=0)
    assert torch.equal(Rows([path], plain.columns).features, plain.tensors[0])


def test_a_name_that_two_columns_fit_is_not_guessed():
    table = read({"ab": NOISE, "AB": NOISE[::-1], "y": NOISE})
    assert list(read(target="AB").columns) == ["ab", "y"]
    with pytest.raises(ConfigError, match='"Ab" may be the column "ab" or "AB"'):
        read(target="Ab")
    for name in ("ab", "Ab"):
        with pytest.raises(ConfigError, match="has no column"):
            Rows([write("n.csv", {name: [1.0]})], table.columns)
    with pytest.raises(ConfigError, match="row 3 repeats the header"):
        read("X,Y\na,b\nX,Y\n", kind="class")


def test_the_sheet_with_the_exact_names_is_still_the_one():
    import xlsxwriter

    with xlsxwriter.Workbook("t.xlsx") as book:
        for name, value in (("Y", 1), ("y", 2)):
            book.add_worksheet().write_column(0, 0, [name, value])
    assert read_sheet(Path("t.xlsx"), ["y"]).text("y").to_list() == ["2"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_texts_keep_their_ids_and_match_names_in_any_case(suffix):
    path = write(f"t.{suffix}", {"Id": ["007", "8"], "Text": ["a", "b"], "LABEL": ["p", "q"]})
    table = TextTable(str(path), "all")
    assert table.classes == ["p", "q"] and table.origin(0).items() >= {"Id": "007", "text": "a"}.items()
    found = read_texts([path], [], ["text"], None)
    assert [(text.origin["Id"], text.content) for text in found] == [("007", "a"), ("8", "b")]


def test_labels_of_images_match_names_in_any_case():
    Image.new("RGB", (4, 4)).save("a.png")
    write("l.csv", {"File": ["a.png"], "Kind": ["cat"], "other": ["x"]})
    assert list(labelled_images(Path.cwd(), "l.csv", "file", "kind")["train"]) == ["cat"]


@pytest.mark.parametrize(
    ("name", "shown", "form"),
    [
        ("id", "id", "{:03}"),
        ("id", "id", "1.{}"),
        ("PassengerId", "PassengerId", "{}"),
        ("uuid", "uuid", "é{}f"),
        ("n", "n", "{}"),
        ("voucher", "voucher", "QX-{}"),
        ("index", "table_index", "{}"),
        ("row", "table_row", "{}"),
        ("count", "table_count", "{}"),
        ("label", "table_label", "L{}"),
        ("p_id", "table_p_id", "{}"),
    ],
)
def test_rows_keep_their_id_as_it_is_spelt(name, shown, form):
    ids = [form.format(n) for n in range(60)]
    train = read({"x": NOISE, name: ids, "y": range(60)}, val_share=0.2)
    val = read(split="val", val_share=0.2, columns=train.columns)
    for side in (train, val):
        for index, y in enumerate(side.targets.int().tolist()):
            assert side.origin(index) == {"input": "t.csv", "row": y + 2, shown: ids[y]}
    assert Rows([Path("t.csv")], train.columns).origin(10) == {"input": "t.csv", "row": 12, shown: ids[10]}


def test_a_feature_or_a_target_is_no_id():
    table = read({"store_id": [1, 2] * 30, "class_id": range(60)}, target="class_id")
    assert table.origin(0) == {"input": "t.csv", "row": 2}


def test_predict_keeps_ids_and_takes_a_file_without_them(train, cli):
    write("t.csv", {"ID": range(60), "X": NOISE, "Y": NOISE})
    run = train(base=RUN)
    files = {"a.csv": {"x": [0.5]}, "b.csv": {"ID": ["007"], "X": [0.5]}, "c.xlsx": {"id": [12], "x": [0.5]}}
    paths = [str(write(*each)) for each in files.items()]
    rows = [json.loads(line) for line in cli("predict", run, *paths, "--json").out.splitlines()]
    assert [row["ID"] for row in rows] == [None, "007", "12"]
    assert [row["value"] for row in rows] == pytest.approx([rows[0]["value"]] * 3)
    assert cli("eval", run, "--data", write("e.csv", {"x": NOISE, "y": NOISE})).json()["samples"] == 60


_UNDER_A_LIMIT = """
import resource, sys
from pathlib import Path
from runner.data.tables.files import read_sheet
resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
for name in sys.argv[1:]:
    try:
        print(read_sheet(Path(name), ["y"]).text("y").to_list())
    except Exception as error:
        print(type(error).__name__, error)
"""


def test_a_stray_cell_far_away_does_not_abort_the_process():
    import xlsxwriter

    for name in ("stray", "styled", "elsewhere"):
        with xlsxwriter.Workbook(f"{name}.xlsx") as book:
            page = book.add_worksheet("Data")
            page.write_column(0, 0, ["y", 1, 2])
            page = book.add_worksheet() if name == "elsewhere" else page
            page.write("XFD1048576", None if name == "styled" else "x", book.add_format({"bold": True}))
    names = [str(Path(f"{name}.xlsx").absolute()) for name in ("stray", "styled", "elsewhere")]
    done = subprocess.run([sys.executable, "-c", _UNDER_A_LIMIT, *names], cwd=ROOT, capture_output=True, text=True)
    refused, *others = done.stdout.splitlines()
    assert refused.startswith(f'ConfigError {names[0]}: the sheet "Data"') and "stray cell" in refused
    assert others == ["['1', '2']"] * 2

import json
import logging
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from runner.data.tables.table import Rows, Table
from runner.errors import ConfigError
from runner.loader.choose import choose
from runner.loader.in_memory import InMemory
from runner.loader.order import Order
from runner.loader.source import Source
from tests.support.runs import assert_same_run, callback, record

NEW = {"header": None, "dates": "numbers", "ids": "drop", "exact_targets": True, "val_share": 0}
RUN = ["experiment=table", "data.path=t.csv", "data.target=y", "logger=none", "trainer.epochs=2", "trainer.threads=1"]
NOISE = np.random.default_rng(0).random(60).round(3).tolist()
DAYS = [date(2024, 1, 1) + timedelta(n) for n in range(60)]


def read(content=None, path="t.csv", split="train", target="y", kind="number", **options):
    if isinstance(content, dict):
        pl.DataFrame(content).write_csv(path)
    elif content:
        Path(path).write_text(content)
    return Table(path, target, split, kind, **NEW | options)


@pytest.mark.parametrize("suffix", ["tsv", "parquet", "jsonl", "xlsx"])
def test_every_format_gives_the_same_table(suffix):
    frame = pl.DataFrame(
        {
            "x": [None, *(n / 7e3 for n in range(1, 60))],
            "small": [n / 1e12 for n in (1, 2, 4)] * 20,
            "code": ["007", "7", "NA"] * 20,
            "zip": [10, 20] * 30,
            "flag": [True, False] * 30,
            "day": DAYS,
            "y": NOISE,
        }
    ).with_columns(pl.col("x").round(12))
    frame.write_csv("t.csv"), frame.write_csv("t.tsv", separator="\t"), frame.write_parquet("t.parquet")
    frame.write_ndjson("t.jsonl"), frame.write_excel("t.xlsx", position="B3")
    plain, other = read(categorical=["zip"]), read(path=f"t.{suffix}", categorical=["zip"])
    assert other.columns == plain.columns and list(plain.columns) == frame.columns[:-1]
    torch.testing.assert_close(other.tensors, plain.tensors, atol=0, rtol=0)
    rows = Rows([Path(f"t.{suffix}")], plain.columns)
    assert torch.equal(rows.features, plain.tensors[0])
    assert rows.origin(1)["row"] == {"tsv": 3, "xlsx": 5}.get(suffix, 2)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "xlsx"])
def test_a_file_of_another_format_is_refused(suffix):
    with pytest.raises(ConfigError, match="cannot be read as"):
        read("x,y\n1,2\n", f"t.{suffix}")


def test_a_mixed_column_of_a_workbook_is_named_by_row():
    import xlsxwriter

    with xlsxwriter.Workbook("t.xlsx") as book:
        book.add_worksheet().write(0, 0, "Notes")
        page = book.add_worksheet()
        for number, cells in enumerate([["x", "y"], [1.5, 1], [], [2, 2], ["2x", 3]]):
            page.write_row(number, 0, cells)
    with pytest.raises(ConfigError, match='row 5, column "x": "2x"'):
        read(path="t.xlsx")


@pytest.mark.parametrize(
    ("line", "category"),
    [('1, "a, b",2', "a, b"), ('1,5" pipe,2', '5" pipe'), ('1,5",2', '5"'), ('1,"a\n""b""",2,', 'a\n"b"')],
)
def test_quotes_are_read_as_a_spreadsheet_does(line, category):
    assert read(f"x,kind,y\n{line}\n{line}\n2,z,3\n").columns["kind"] == {"categories": [category, "z"]}


def test_an_inch_mark_in_the_header_loses_no_rows():
    assert read('size",y\n1,2\n3,4\n', categorical=['size"']).targets.tolist() == [2, 4]
    assert read('size",y\n1",2\n3,4\n').targets.tolist() == [2, 4]


def test_what_comes_after_the_first_rows_still_decides_a_column():
    top = "x,code,y\n" + "1.5,7,1\n" * 150
    assert read(top + "2,007,2\n").columns["code"] == {"categories": ["007", "7"]}
    assert read(top + '"1,000.5",7.5,2\n').columns["x"]["mean"] == pytest.approx((225 + 1000.5) / 151)
    with pytest.raises(ConfigError, match='row 152, column "x": "inf"'):
        read(top + "inf,7,2\n")
    with pytest.raises(ConfigError, match='row 154 ends before column "x"'):
        read("y,code,x\n" + "1,7,\n" * 150 + "\n,,\n2,7\n")


@pytest.mark.parametrize(
    ("name", "cells", "is_kept"),
    [
        ("n", list(range(1, 61)), False),
        ("n", [n * 7 % 60 for n in range(60)], False),
        ("PassengerId", [n**2 for n in range(60)], False),
        ("voucher", [f"{'' if n % 4 else 'QX '}{5000 + 13 * n}" for n in range(60)], False),
        ("year", list(range(1950, 2010)), True),
        ("paid", [n**2 for n in range(60)], True),
    ],
)
def test_row_numbers_and_codes_are_left_out(name, cells, is_kept, caplog):
    assert (name in read({name: cells, "x": NOISE, "y": NOISE}).columns) == is_kept != ("left out" in caplog.text)
    assert name == "voucher" or name in read(ids="keep").columns


def test_a_mark_for_missing_is_questioned_and_can_be_named(caplog):
    read({"x": [-200.0] * 3 + NOISE[3:], "y": [*NOISE[:58], 9999.0, 9999.0]})
    assert "data.missing=[-200]" in caplog.text and "data.missing=[9999]" in caplog.text
    with pytest.raises(ConfigError, match=r"row 60.*data.missing_target=drop"):
        read(missing=[-200, 9999])
    caplog.clear()
    table = read(missing=[-200, 9999], missing_target="drop")
    assert len(table) == 58 and table.columns["x"]["mean"] == pytest.approx(np.mean(NOISE[3:58]))
    assert "2 rows have no target" in caplog.text and "far outside" not in caplog.text


@pytest.mark.parametrize("content", ["4,27.5,1\n8,21.7,0\n", "5.1,3.5,a\n4.9,3,a\n", "u,p,a\nu,q,b\nv,p,a\n"])
def test_a_file_without_a_header_is_refused_as_that(content):
    with pytest.raises(ConfigError, match="no header row"):
        read(content, target=1, kind="class")
    table = read(target=3, kind="class", header=False)
    assert list(table.columns) == ["1", "2"] and len(table) == content.count("\n")


def test_numbers_can_be_names():
    assert list(read("land,2019,2020\na,1.5,2\nb,3,4\n", target=2020).columns) == ["land", "2019"]
    assert list(read("400,450,y\n1.5,2,3\n3,4,5\n").columns) == ["400", "450"]
    assert list(read("4,27.5,1\n8,21.7,0\n", target=1, header=True).columns) == ["4", "27.5"]


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y/%m/%d %H:%M", "%d.%m.%Y", "%m/%d/%y %I:%M %p", "%d-%b-%y", "%B %d, %Y"),
        *("%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%dT%H:%M:%S-03:30", "%d %b %Y"),
    ],
)
def test_dates_become_seconds_and_a_place_in_the_week(form):
    cells = [datetime(day.year, day.month, day.day, 14, 5).strftime(form) for day in DAYS]
    moments = [datetime.strptime(cell, form).replace(tzinfo=UTC) for cell in cells]
    seconds = np.array([moment.timestamp() for moment in moments]) + (12600 if "03:30" in form else 0)
    table = read({"day": cells, "y": NOISE})
    assert table.columns["day"]["mean"] == seconds.mean() and table.columns["day"]["periods"] == [604800]
    turn = 2 * np.pi * seconds / 604800
    expected = np.stack([(seconds - seconds.mean()) / seconds.std(), np.sin(turn), np.cos(turn)], 1)
    np.testing.assert_allclose(table.tensors[0], expected, atol=1e-6)


def test_day_and_month_are_never_guessed():
    with pytest.raises(ConfigError, match=r'row 2, column "day".*data.dates=day_first'):
        read("day,y\n01/02/2024,1\n01/02/2024,2\n")
    for order, month, day in (("day_first", 2, 1), ("month_first", 1, 2)):
        assert read(dates=order).columns["day"]["mean"] == datetime(2024, month, day, tzinfo=UTC).timestamp()
    assert read(dates="text").columns["day"] == {"categories": ["01/02/2024"]}
    with pytest.raises(ConfigError, match=r"row 3.*not a date with the day first"):
        read("day,y\n13/02/2024,1\n02/13/2024,2\n14/02/2024,2\n")


def test_a_split_by_time_holds_out_the_latest_rows(caplog):
    read({"day": DAYS[::-1], "y": list(range(60))[::-1]}, val_share=0.2)
    assert "data.split_by=day" in caplog.text
    caplog.clear()
    sides = [read(split=s, split_by="day", val_share=0.2, test_share=0.1) for s in ("test", "val", "train")]
    assert [y for side in sides for y in side.targets.tolist()] == list(range(60))[::-1]
    assert list(map(len, sides)) == [6, 12, 42] and "at random" not in caplog.text
    with pytest.raises(ConfigError, match="rows that are later"):
        read(split_by="day", folds=3)


def test_a_group_is_in_one_fold_or_in_the_test_set():
    read({"who": [f"p{n % 12}" for n in range(60)], "x": NOISE, "y": [n % 12 for n in range(60)]})
    options = {"split_by": "who", "folds": 3, "test_share": 0.25}
    sides = [read(split="test", **options), *(read(split="val", fold=fold, **options) for fold in range(3))]
    groups = [set(side.targets.tolist()) for side in sides]
    assert sorted(y for group in groups for y in group) == list(range(12))
    train = read(**options)
    assert set(train.targets.tolist()) == groups[2] | groups[3] and list(train.columns) == ["x"]


def test_large_targets_keep_their_differences():
    large = [1700000000 + 10 * n for n in range(60)]
    assert read({"x": NOISE, "y": large}).targets.tolist() == large
    assert read(exact_targets=False).targets.dtype == read({"x": NOISE, "y": NOISE}).targets.dtype == torch.float32


def test_many_categories_are_made_one_hot_a_batch_at_a_time():
    codes = np.arange(9000) * 7 % 900
    table = read({"a": NOISE * 150, "town": [f"t{code:03}" for code in codes], "b": NOISE * 150, "y": codes})
    loader = choose(Source(table, Order(9000, 64)), torch.device("cpu"))
    (features, targets), _ = next(loader.batches(0, 1)).parts[0]
    assert isinstance(loader, InMemory) and sum(tensor.nbytes for tensor in loader.tensors) == 9000 * 16
    assert torch.equal(features[:, 1:-1], torch.eye(900)[targets.long()]) and table.is_packed
    assert torch.equal(table[5][0], table.tensors[0][5]) and table[5][0][0] == table[5][0][-1] != 0


def test_the_log_names_an_encoding_that_is_not_utf_8(caplog):
    caplog.set_level(logging.INFO)
    read("größe,y\n1,2\n3,4\n")
    assert "is read as" not in caplog.text
    Path("t.csv").write_bytes("größe,y\n1,2\n3,4\n".encode("cp1252"))
    assert list(read().columns) == ["größe"] and "is read as cp1252" in caplog.text


def test_the_keys_hold_in_resume_eval_and_predict(train, cli):
    days = [day.strftime("%d/%m/%Y") for day in DAYS]
    pl.DataFrame({"Id": range(60), "day": days, "x": [-9.0, *NOISE[1:]], "y": [None, *NOISE[1:]]}).write_csv("t.csv")
    keys = ["data.split_by=day", "data.missing=[-9]", "data.missing_target=drop", "data.test_share=0.1"]
    run = train(*keys, callback("Trip", at=1), base=RUN, code=143)
    cli("resume", run)
    assert_same_run(run, train(*keys, "loader.num_workers=1", base=RUN))
    assert list(record(run)["facts"]["columns"]) == ["day", "x"]
    assert [cli("eval", run, *more).json()["samples"] for more in ([], ["--split", "test"])] == [12, 6]
    cli("eval", run, "data.split_by=x", code=2)
    Path("new.csv").write_text("day,x\n01/02/2024,-9\n")
    Path("new.jsonl").write_text('{"day": "2024-02-01", "x": null}\n')
    one, other = map(json.loads, cli("predict", run, "new.csv", "new.jsonl", "--json").out.splitlines())
    assert one["value"] == pytest.approx(other["value"])


def test_a_scripts_own_keys_of_the_same_names_stay_its_own(train):
    pl.DataFrame({"x": NOISE, "y": NOISE}).write_csv("t.csv")
    own = ["+data.header=3", "+data.dates=2020", "+data.split_by=site", "+note=${data.split_by}"]
    assert_same_run(train(*own, base=RUN), train(base=RUN))


@pytest.mark.parametrize(
    ("trained", "later"),
    [
        (["False", "True"], [False, True]),
        (["FALSE", "TRUE"], [False, True]),
        (["1.0", "2.50"], [1.0, 2.5]),
        (["2024-01-01", "2024-01-02"], [datetime(2024, 1, 1), datetime(2024, 1, 2)]),
    ],
)
@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_a_category_or_class_is_found_as_another_format_spells_it(trained, later, suffix):
    table = read({"c": trained, "y": trained}, kind="class", categorical=["c"], header=True)
    frame = pl.DataFrame({"c": later[::-1], "y": later[::-1]})
    (frame.write_parquet if suffix == "parquet" else frame.write_excel)(f"n.{suffix}")
    new = read(path=f"n.{suffix}", split="all", kind="class", columns=table.columns, classes=table.classes, header=True)
    assert [(x.tolist(), int(y)) for x, y in (new[0], new[1])] == [([0, 1], 1), ([1, 0], 0)]


def test_a_cell_that_may_be_either_of_two_categories_is_neither(caplog):
    table = read({"c": ["True", "true", "7"], "y": [1, 2, 3]}, header=True, categorical=["c"])
    Path("n.csv").write_text("c\nTRUE\n007\n")
    assert not Rows([Path("n.csv")], table.columns).features.any()
    assert 'such as "TRUE"' in caplog.text


def test_the_log_gives_the_span_of_a_split_by_time(caplog):
    with caplog.at_level(logging.INFO):
        read({"day": DAYS[::-1], "y": NOISE}, split="val", val_share=0.25, split_by="day")
    assert f'val has 15 rows, with "day" from {DAYS[45]} to {DAYS[59]}' in caplog.text


def test_eval_warns_of_another_file_once(train, cli):
    pl.DataFrame({"x": NOISE, "y": NOISE}).write_csv("t.csv")
    pl.DataFrame({"x": [None, 0.5], "y": [0.1, 0.2]}).write_csv("n.csv")
    result = cli("eval", train(base=RUN), "--data", "n.csv")
    assert (result.out + result.err).count("no number") == 1

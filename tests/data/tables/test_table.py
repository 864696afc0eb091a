from pathlib import Path

import numpy as np
import pytest
import torch

from runner.data.tables.table import Table
from runner.errors import ConfigError

CLEAN = "größe,code,city,y\n1.5,007,Köln,10.25\n2.5,7,Zürich,20\n1250.5,NA,Köln,-3\n4,7,São Paulo,40\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read(content, target_kind="number", target="y", **options):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Table("t.csv", target, "train", target_kind, **{"val_share": 0, **options})


def test_numbers_are_standardised_and_labels_stay_distinct():
    table, sizes = read(CLEAN), np.array([1.5, 2.5, 1250.5, 4])
    features, targets = table.tensors
    assert features[:, 0].tolist() == pytest.approx((sizes - sizes.mean()) / sizes.std())
    assert table.columns["code"] == {"categories": ["007", "7", "NA"]} and targets.tolist() == [10.25, 20, -3, 40]
    assert features[:, 1:4].tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 0]]
    assert read(CLEAN, "class", "code").classes == ["007", "7", "NA"]


SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("1250,5", "1.250,5"),
    "quoted thousands": CLEAN.replace("1250.5", '"1,250.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "windows-1252": CLEAN.encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Prices, by y, in 2024\n\n" + CLEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "padding": CLEAN.replace(",", " , "),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_spreadsheets_save_them_give_the_clean_result(form):
    clean, saved = read(CLEAN), read(SAVED[form])
    assert saved.columns == clean.columns
    torch.testing.assert_close(saved.tensors, clean.tensors, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("2.5", "2.5x"), 'row 3, column "größe": "2.5x"'),
        (CLEAN.replace(",20", ","), 'row 3, column "y": the target is missing'),
        ("Title\n\n" + CLEAN.replace(",20", ",inf"), 'row 5, column "y"'),
        (CLEAN.replace(",20", ""), 'row 3 ends before column "y"'),
        (CLEAN.replace("Zürich", "Zürich, CH"), "row 3 has cells past"),
        (CLEAN.replace("Zürich", '"Zürich'), "row 3.*quotes"),
        (CLEAN.replace("city", "code"), 'two columns are named "code"'),
        (CLEAN.replace(",y", ",yy"), 'no column "y". Did you mean "yy"'),
        (CLEAN + "1258.5,,Total,67.25\n", 'row 6, column "city".*a total'),
        ('x,y\n"1,234",1\n"2,500",2\n', 'row 2, column "x".*data.decimal'),
        ("x,y\n$12,1\n$13,2\n", 'row 2, column "x"'),
        (b"PK\x03\x04\x00\x00\x00\x01\x81\x8d\x00", "not text"),
    ],
)
def test_what_cannot_be_read_is_named_by_row_and_column(content, words):
    with pytest.raises(ConfigError, match=words):
        read(content)


def test_an_empty_cell_gets_the_mean_and_a_message(caplog):
    assert read(CLEAN.replace("2.5", "")).tensors[0][1, 0] == 0 and 'row 3, column "größe"' in caplog.text


def test_doubtful_categories_get_a_message(caplog):
    read(CLEAN)
    assert "spell" not in caplog.text and "unit" not in caplog.text
    assert read(CLEAN.replace("Zürich", "KÖLN"), "class", "city").classes == ["KÖLN", "Köln", "São Paulo"]
    assert 'row 3, column "city": "KÖLN" and "Köln"' in caplog.text
    read("x,y\n" + "".join(f"{n}.5 mm,{n}\n" for n in range(12)))
    assert 'row 2, column "x": "0.5 mm"' in caplog.text


def test_statistics_come_from_the_training_rows_alone():
    train = read("x,y\n" + "".join(f"{n**2},{n}\n" for n in range(20)), val_share=0.25, seed=3)
    val = Table("t.csv", "y", "val", "number", val_share=0.25, seed=3, columns=train.columns)
    seen, held_out = train.tensors[1].numpy(), val.tensors[1].numpy()
    assert sorted([*seen, *held_out]) == list(range(20)) and len(held_out) == 5
    assert val.tensors[0][:, 0].tolist() == pytest.approx((held_out**2 - (seen**2).mean()) / (seen**2).std(), abs=1e-5)

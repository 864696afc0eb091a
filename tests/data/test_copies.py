import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from runner.data.copies import Files, equal_rows, row_hashes
from runner.data.folds import cut
from runner.data.images.arrays import ImageArrays
from runner.data.images.digits import Digits
from runner.data.overlap import builtin_overlaps
from runner.data.tables.table import Table
from runner.data.text.text_table import TextTable
from tests.support.runs import said
from tests.support.samples import write_folder

PHOTOS = ["data=image_folder", "data.root=photos", "data.size=4", "model=mlp", "trainer.epochs=1", "logger=none"]


def between(kind, columns, **options):
    pl.DataFrame(columns).write_csv("t.csv")
    train = kind(path="t.csv", split="train", **options)
    given = {"columns": train.columns} if kind is Table else {}
    return builtin_overlaps(train, {"val": kind(path="t.csv", split="val", **options, **given)})["val"]


def test_files_are_read_only_where_sizes_agree_and_must_agree_to_the_last_byte(monkeypatch):
    contents = [b"a" * 5000, b"b" * 5000, b"a" * 70, b"a" * 4999 + b"c", b"b" * 5000, b"a" * 71]
    for name, content in enumerate(contents):
        Path(str(name)).write_bytes(content)
    opened, real = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *more: opened.append(path) or real(path, *more))
    assert Files(["0", "1", "2", "gone"]).copies_in(Files(["3", "4", "5", "gone"])) == [(1, 1)]
    assert sorted(opened) == ["0", "1", "3", "4"]


def test_equal_rows_are_those_that_a_plain_comparison_finds():
    rng = np.random.default_rng(0)
    train, held = (
        [rng.integers(2, size=(n, 5)).astype("f4"), rng.integers(4, size=(n, 2), dtype="i2")] for n in (200, 90)
    )
    known, others = (np.hstack(arrays).tolist() for arrays in (train, held))
    expected = [(index, known.index(row)) for index, row in enumerate(others) if row in known]
    assert expected and equal_rows(held, train, row_hashes(train)) == expected


@pytest.mark.parametrize(("values", "width"), [(2, 3), (4, 5), (10, 5), (100_000, 1)])
def test_rows_that_recur_by_chance_get_no_warning(values, width):
    cells = np.random.default_rng(0).integers(values, size=(width + 1, 2000))
    found = between(Table, {f"c{n}": column for n, column in enumerate(cells)}, target="c0")
    assert found.pairs and not found.is_telling


def test_repeated_measurements_and_long_texts_get_one_but_short_texts_do_not():
    cells = np.random.default_rng(0).random((7, 300)).round(3).repeat(2, 1)
    assert between(Table, {f"c{n}": column for n, column in enumerate(cells)}, target="c0").is_telling
    for ending, is_telling in (("", False), (" and so on" * 6, True)):
        found = between(TextTable, {"text": [f"{n // 2}{ending}" for n in range(200)], "label": ["a", "b"] * 100})
        assert found.pairs and found.is_telling == is_telling


def test_the_digits_have_no_copies_in_their_splits_or_folds():
    train = Digits("train")
    rest = cut(train, 5, 0, "class")
    found = builtin_overlaps(rest, {"val": Digits("val"), "fold": rest.held_out, "train": train})
    assert [len(each.pairs) for each in found.values()] == [0, 0, len(rest)]


def test_training_and_eval_count_the_copies_and_name_one(train, cli):
    for seed, name in enumerate(("photos/train", "photos/val", "photos/test", "new")):
        write_folder(name, seed=seed)
    shutil.copy("photos/train/light/3.bmp", "photos/val/light/copy.bmp")
    run = train(base=PHOTOS)
    (line,) = [line for line in said(train.result).splitlines() if "also in the training set" in line]
    assert "data.val: 1 of its 21 samples" in line and "val/light/copy.bmp" in line and "train/light/3.bmp" in line
    assert "data.val overlaps with its training set" in said(cli("compare", run))
    assert "also in" not in said(cli("eval", run, "--data", "new"))
    shutil.copytree("photos/train/dark", "new/dark", dirs_exist_ok=True)
    assert "10 of its 20 samples are also in the training set" in said(cli("eval", run, "--data", "new"))
    assert "also in" not in said(cli("eval", run, "--data", "new", "data.check_overlap=false"))
    train("data.check_overlap=false", base=PHOTOS)
    assert "also in" not in said(train.result)
    shutil.rmtree("photos")
    assert "is not searched for copies" in said(cli("eval", run, "--data", "new"))


@pytest.mark.parametrize("copied", [[], [7, 30, 50]])
@pytest.mark.parametrize("blank_rows", [4, 100])
def test_images_that_are_equal_only_in_the_middle_are_no_copies(copied, blank_rows):
    images = np.random.default_rng(0).integers(256, size=(120, 1, 16, 16), dtype=np.uint8)
    images[:blank_rows, :, 4:12] = images[110:, :, 4:12] = 0
    images[60] = images[30]
    images[100 : 100 + len(copied)] = images[copied]
    train, held = (ImageArrays(part, np.zeros(len(part)), ["a"]) for part in (images[:100], images[100:]))
    assert builtin_overlaps(train, {"val": held})["val"].pairs == list(enumerate(copied))

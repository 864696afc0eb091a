"""Each origin is checked against the file that the test wrote."""

import csv
import json
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from runner.data.folds import cut
from runner.data.images.folder import ImageFolder
from runner.data.origins import origin_of
from runner.data.shards import Shards
from runner.data.tables.table import Table
from runner.data.text.characters import Characters
from runner.data.text.instructions import Instructions
from runner.data.text.text_table import TextTable
from tests.support.language import write_lines
from tests.support.samples import write_folder


def test_rows_of_tables_keep_their_numbers_through_splits_and_folds():
    lines = [["x", "y", "text", "label"], *([n % 7, n, f"text {n}", "ab"[n % 2]] for n in range(2, 42))]
    with open("t.csv", "w", newline="") as file:
        csv.writer(file).writerows(lines)
    fold = cut(Table("t.csv", "y", "train", drop=["text"]), 3, 1, "number")
    both = ConcatDataset([Subset(fold, [4, 2]), fold])
    rows = [int(both[n][1]) for n in range(9)]  # The column of codes is the table's id.
    assert [origin_of(both, n) for n in range(9)] == [
        {"input": "t.csv", "row": r, "table_text": f"text {r}"} for r in rows
    ]
    texts = TextTable("t.csv", "train")
    assert all((row := origin_of(texts, n))["text"] == f"text {row['row']}" for n in range(len(texts)))


def test_an_image_is_named_by_its_file():
    from torchvision.datasets import ImageFolder as Theirs

    write_folder("photos", each=4)
    for dataset in (ImageFolder("photos", "train", size=4), Theirs("photos")):
        for index in range(len(dataset)):
            path = Path(origin_of(dataset, index)["input"])
            assert Image.open(path) and path.parent.name == dataset.classes[dataset[index][1]]


def test_texts_and_records_say_where_they_are():
    Path("a.txt").write_text("abcdéfghijklmnopqrst")
    assert origin_of(Characters("a.txt", "all", context=4), 1) == {"text": "éfgh"}
    write_lines("a.jsonl", [{"prompt": f"q{n}", "answer": "a"} for n in range(1, 6)])
    found = origin_of(Instructions("a.jsonl", "all"), 2)
    assert found["input"] == "a.jsonl, line 3" and "\nq3\n" in found["text"]
    assert json.dumps(origin_of(Shards("a.jsonl"), 2)).endswith('a.jsonl", "place": "line 3"}')
    assert origin_of(torch.zeros(3), 1) == {}

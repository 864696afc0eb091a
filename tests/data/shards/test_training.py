import gzip
import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runner.data.shards import Shards, index
from tests.support.runs import TINY, assert_same_run, callback, record, weights
from tests.support.shards import rows

OWN = "tests.support.shards"
STOP = callback("Trip", at=7)


def sets(decode=f"{OWN}.decode", more=""):
    node = f"_target_:runner.data.shards.Shards,decode:{decode},window:2{more}"
    shards = [f"+data.{split}={{{node},files:'{split}/*'}}" for split in ("train", "val")]
    return [*TINY, "~data", *shards]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(index, "BLOCK_RECORDS", 6)
    for split, size in (("train", 50), ("val", 30)):
        Path(split).mkdir()
        lines = [json.dumps(row) + "\n" for row in rows(size)]
        Path(split, "a.jsonl").write_text("".join(lines[:10]))
        Path(split, "b.jsonl.gz").write_bytes(gzip.compress("".join(lines[10:20]).encode()))
        pq.write_table(pa.Table.from_pylist(rows(size)[20:]), f"{split}/c.parquet")


def test_a_resume_with_other_workers_and_copied_files_ends_with_the_same_bits(train, cli):
    whole, run = train(base=sets()), train(STOP, base=sets(), code=143)
    assert "window was 2 and is now 3" in cli("resume", run, "data.train.window=3", code=2).err
    shutil.copytree("train", "kept")
    Path("train/a.jsonl").write_text(Path("kept/a.jsonl").read_text().replace("1", "2"))
    assert "data.train is not the data" in cli("resume", run, code=2).err
    shutil.copy("kept/a.jsonl", "train")
    os.utime("val/c.parquet")
    shutil.rmtree("cache")
    cli("resume", run, "loader.num_workers=2")
    assert_same_run(run, whole)


def test_decode_is_a_name_a_function_or_an_object(train):
    nodes = [f"{OWN}.decode", f"{{_target_:{OWN}.Decoder,noise:0.1}}", f"{{_target_:{OWN}.decode,_partial_:true}}"]
    nodes.append(f"{{_target_:{OWN}.decode}}")
    found = [weights(train("trainer.epochs=1", base=sets(node)))["head.bias"].tolist() for node in nodes]
    assert found == [found[0]] * 4


def test_a_bad_record_in_a_worker_is_named(train):
    with open("train/a.jsonl", "a") as file:
        file.write('{"y": 1}\n')
    train("loader.num_workers=1", base=sets(), code=1)
    assert "a.jsonl, line 11: decode raised KeyError: 'x'" in train.result.out + train.result.err


def test_auto_sizes_are_measured_and_classes_spare_reading_the_data(train, cli, monkeypatch):
    assert record(train("model=mlp", "trainer.epochs=1", base=sets()))["facts"]["num_classes"] == 3
    read, get = set(), Shards.__getitem__
    monkeypatch.setattr(Shards, "__getitem__", lambda self, at: (len(self) == 50 and read.add(at)) or get(self, at))
    plan = cli("plan", *sets(more=",classes:[a,b,c]"), "model=mlp").out
    assert "shuffled within 2 of 9 blocks" in plan and len(read) < 25


@pytest.mark.parametrize("other", [["sampler=balanced"], ["data.folds=2", "data.fold=0"]])
def test_samplers_and_folds_work_and_warn_of_random_reads(train, other):
    train(*other, "trainer.epochs=1", base=sets())
    assert "Samples are read at random" in train.result.out + train.result.err

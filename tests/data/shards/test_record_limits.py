import gzip
import io
import tarfile
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runner.data.shards import lines, parquet, tars
from runner.data.shards.records import read_records
from runner.errors import ConfigError
from tests.data.shards.test_shards import tar

LIMIT = 2**16


@pytest.fixture(autouse=True)
def low_limit(workspace, monkeypatch):
    for module in (lines, parquet, tars):
        monkeypatch.setattr(module, "RECORD_BYTES", LIMIT)


def read(name, data=None, **options):
    if data is not None:
        Path(name).write_bytes(data)
    return [record for _, record in read_records(Path(name), **options)]


@pytest.mark.parametrize(
    ("name", "piece", "separator", "place"),
    [
        ("a.jsonl.gz", b"xx", "\n", "line 2"),
        ("a.txt.gz", b"x\n", None, "line 1"),
        ("a.txt.gz", b"x\r", "%", "line 1"),
        ("a.txt.gz", b" \n", "\n", r"line \d+"),
        ("a.tar.gz", b"xx", "\n", "sample b"),
    ],
)
def test_a_large_record_is_refused_without_reading_it_all(name, piece, separator, place):
    content = piece * 2**22
    content = tar([("a.x", b""), ("b.x", content)]) if "tar" in name else b"{}\n" + content
    Path(name).write_bytes(gzip.compress(content, 1))
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=f"{name}, {place}: a record may have at most"):
            read(name, separator=separator)
        assert tracemalloc.get_traced_memory()[1] < len(content) / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("ending", [b"\n", b"\r", b"\r\n"])
def test_the_limit_is_on_a_record_and_not_on_the_file(ending):
    line = "x" * (LIMIT - len(ending))
    assert read("a.txt", (line.encode() + ending) * 3) == [{"text": line}] * 3


def test_the_files_of_a_sample_count_together():
    half = b"x" * (LIMIT // 2)
    assert len(read("a.tar", tar([(f"{key}.x", half) for key in "abc"]))) == 3
    with pytest.raises(ConfigError, match="sample a: a record may"):
        read("a.tar", tar([(f"a.{field}", half) for field in "xyz"]))


@pytest.mark.parametrize(("small", "place"), [(0, "row group 1"), (9, "row 10")])
def test_a_large_row_is_refused_only_if_its_column_is_read(small, place):
    pq.write_table(pa.table({"text": ["x"] * small + ["x" * 2 * LIMIT], "n": range(small + 1)}), "a.parquet")
    assert len(read("a.parquet", fields=["n"])) == small + 1
    with pytest.raises(ConfigError, match=f"a.parquet, {place}: a record may"):
        read("a.parquet")


@pytest.mark.parametrize(("name", "pack"), [("a.jsonl", bytes), ("a.tar", lambda raw: tar([("a.json", raw)]))])
def test_json_may_have_a_hundred_levels(name, pack):
    def nested(depth):
        return pack(b'{"b": [], "a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}")

    assert len(read(name, nested(100))) == 1
    for depth in (101, 20_000):
        with pytest.raises(ConfigError, match=f"{name}.*nested more than 100 levels"):
            read(name, nested(depth))


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_vast_header_is_refused(format):
    with tarfile.open("a.tar", "w", format=format) as file:
        file.addfile(tarfile.TarInfo("x" * 2**21), io.BytesIO())
    with pytest.raises(ConfigError, match="header at byte 0 has more than 1 MiB"):
        read("a.tar")

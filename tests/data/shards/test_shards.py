import bz2
import errno
import gzip
import io
import json
import logging
import lzma
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runner.data.cache import cached
from runner.data.download import cache_dir
from runner.data.shards import Shards, index
from runner.data.shards.records import find_files, read_records
from runner.errors import ConfigError
from runner.loader.order import Order
from runner.loader.source import Source

ROWS = [{"text": f"naïve\u2028{number} " + "x" * (number % 9), "n": number} for number in range(50)]
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture(autouse=True)
def small_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(index, "BLOCK_RECORDS", 7)


def write(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)
    return name


def jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as file:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            file.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def records(name, **options):
    """By index, backwards, and also as a stream."""
    data = Shards(name, window=2, **options)
    found = [data[number] for number in reversed(range(len(data)))][::-1]
    assert found == [record for _, record in read_records(Path(name), **options)]
    return found


@pytest.mark.parametrize("suffix", PACKERS)
def test_json_lines_are_read_however_they_are_compressed(suffix):
    pack = PACKERS[suffix]
    name = write(f"a.jsonl{suffix}", pack(jsonl(ROWS[:20])) + pack(jsonl(ROWS[20:])))
    assert records(name) == ROWS
    assert Shards(name).content_digests() == Shards(write("plain.jsonl", jsonl())).content_digests()
    copies = sum(path.stat().st_size for path in cache_dir("shards").glob("*/copies"))
    assert bool(copies) == bool(suffix)


@pytest.mark.parametrize("ending", [b"\r\n", b"\r", b"\n \n"])
def test_line_endings_blank_lines_and_a_byte_order_mark_change_nothing(ending):
    assert records(write("a.JSONL", b"\xef\xbb\xbf" + jsonl().rstrip().replace(b"\n", ending))) == ROWS


def test_parquet_is_read_across_row_groups_and_by_column():
    pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet", row_group_size=20)
    assert records("a.parquet") == ROWS
    assert records("a.parquet", fields=["n"]) == [{"n": number} for number in range(50)]
    with pytest.raises(ConfigError, match=r'a.parquet has no column "txt". Did you mean "text"'):
        Shards("a.parquet", fields=["txt"])
    texts = pa.array([b"ok"] * 9 + [b"\xff"]).view(pa.string())
    pq.write_table(pa.table({"text": texts}), "b.parquet")
    with pytest.raises(ConfigError, match=r"b.parquet, row 10 cannot be read"):
        Shards("b.parquet")


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
def test_a_tar_file_gives_the_files_of_each_sample(suffix):
    keys = [f"set.v1/{'long' * 10 * (number % 5)}{number}" for number in range(20)]
    files = {"seg.PNG": b"\0\xff", "cls": b"3\n", "txt": "é".encode(), "json": b'{"a": 1}'}
    members = [(f"{key}.{field}", data) for key in keys for field, data in files.items()]
    members.insert(2, ("set.v1/._0.cls", b"of macOS"))
    joined = tar(members[:41]) + tar(members[41:])
    expected = [{"__key__": key, "seg.png": b"\0\xff", "cls": 3, "txt": "é", "json": {"a": 1}} for key in keys]
    assert records(write(f"a.tar{suffix}", PACKERS[suffix](joined))) == expected


@pytest.mark.parametrize(
    ("separator", "expected"),
    [
        ("\n", ["a 5%", "  b", "%", "c", "%", "%"]),
        ("\\n", ["a 5%", "  b", "%", "c", "%", "%"]),
        ("%", ["a 5%\n\n  b", "c"]),
        ("\n%\n", ["a 5%\n\n  b", "c"]),
        ("", ["a 5%", "  b\n%\nc\n%\n%"]),
        (None, ["a 5%\n\n  b\n%\nc\n%\n%\n"]),
    ],
)
def test_the_separator_says_what_a_record_of_plain_text_is(separator, expected, monkeypatch):
    monkeypatch.setattr(index, "BLOCK_BYTES", 3)
    name = write("quotes", b"a 5%\r\n\r\n  b\n%\nc\n%\n%\n")
    assert records(name, separator=separator) == [{"text": text} for text in expected]


TAR = tar([(f"{number}.bin", b"x" * 600) for number in range(4)])
BAD = [
    ("a.jsonl", jsonl() + b'\n{"text": \n', r"a.jsonl, line 52 is not JSON"),
    ("a.jsonl.gz", gzip.compress(jsonl() + b"[1]"), r"a.jsonl.gz, line 51 is a list"),
    ("a.jsonl", jsonl().decode().encode("utf-16"), r"line 1 is not text in UTF-8"),
    ("a.jsonl.gz", gzip.compress(jsonl())[:-20], r"a.jsonl.gz: .* cut short"),
    ("a.jsonl.zst", PACKERS[".zst"](jsonl())[:-20], r"a.jsonl.zst: .* cut short"),
    ("a.jsonl.gz", jsonl(), r"not what its name says"),
    ("a.txt", b"one\ntwo\ncaf\xe9\n", r"a.txt, line 3 is not text in UTF-8: it has the byte 0xe9"),
    ("a.dat", b"\0\0\0\2", r'a.dat is not in a supported format.* "!\*.dat"'),
    ("a.csv", b"a,b\n1,2\n", r"a.csv is not in a supported format"),
    ("a.parquet", b"PAR1 and no more", r"a.parquet: .* cut short"),
    *[("a.tar", TAR[:end], r"a.tar: .* cut short") for end in (0, 1536, 1600, 2300)],
    ("a.tar", TAR[:1536] + b"?" * 9 + TAR[1545:], r"a.tar: bad checksum at byte 1,536"),
    ("a.tar", tar([("a.x", b""), ("b.x", b""), ("a.y", b"")]), r"a.tar: a.y comes twice, or apart"),
    ("a.tar", tar([("a.cls", b"cat")]), r"a.tar: cannot read a.cls"),
]


@pytest.mark.parametrize(("name", "data", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_file_is_named_before_anything_is_trained(name, data, message):
    with pytest.raises(ConfigError, match=message):
        Shards(write(name, data))
    assert not [path for path in cache_dir("shards").glob("*") if path.is_dir()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode": "nowhere.decode"}, 'cannot find "nowhere.decode"'),
        ({"decode": 3}, "cannot be called"),
        ({"decode": "functools.partial"}, "is a class"),
        ({"separator": "%"}, "would be ignored"),
        ({"fields": "text"}, "Give a list"),
        ({"fields": ["txt"]}, 'line 2 has no field "txt". Did you mean "text"'),
        ({"window": 0}, "1 or more"),
        ({"decode": lambda record: 1 / (record["n"] - 30)}, "a.jsonl, line 32: decode raised ZeroDivisionError"),
        ({"decode": lambda record: record["n"] or None}, "a.jsonl, line 2: decode gave None"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        list(Shards(write("a.jsonl", b"\n" + jsonl()), **options))


def test_what_gives_no_records_or_only_one_is_reported(caplog):
    Shards([write("a.jsonl", b""), write("b.txt", b"one\ntwo")], separator="%")
    assert "a.jsonl has no records" in caplog.text and "no line that is '%'" in caplog.text


def test_patterns_give_each_file_once_and_in_order():
    for name in ("d/b", "d/a[1]", "d/b.dat", "d/test/c", "d/e/f"):
        write(name, b"text")
    Path("d/b.u8").symlink_to("b")
    assert find_files(["d/**", "d/a[1]", "!*.dat", "!test/*"], "k") == [
        Path(name).absolute() for name in ("d/a[1]", "d/b", "d/e/f")
    ]
    for patterns, message in [(["d/*", "e/*"], "k: no file matches .*e/"), ("d", "folder"), (["d/b", "!b"], "no file")]:
        with pytest.raises(ConfigError, match=message):
            find_files(patterns, "k")


def test_only_a_changed_file_is_indexed_again(monkeypatch, caplog):
    monkeypatch.setattr(index, "_GROUP_BYTES", 1)
    monkeypatch.setattr("runner.system.progress._FIRST_SECONDS", -1)
    caplog.set_level(logging.INFO)
    first = Shards([write("a.jsonl", jsonl()), write("b.jsonl", jsonl())])
    caplog.clear()
    assert list(Shards("*.jsonl")) == ROWS * 2 and not caplog.messages
    shutil.copy("a.jsonl", write("copy/z.jsonl", b""))
    assert Shards(["b.jsonl", "copy/*"]).content_digests() == first.content_digests()

    status = os.stat("b.jsonl")
    time.sleep(0.02)  # a tick of the file system's clock
    write("b.jsonl", jsonl().replace(b'"n": 49', b'"n": 94'))
    os.utime("b.jsonl", ns=(status.st_atime_ns, status.st_mtime_ns))
    caplog.clear()
    second = Shards("*.jsonl")
    assert caplog.messages == ["Indexing shards: file 2 of 2, 7 records so far."]
    assert second[-1]["n"] == 94 and second.content_digests() != first.content_digests()
    with pytest.raises(ConfigError, match=r"b.jsonl has changed since it was indexed"):
        first[-1]


def test_an_epoch_reads_each_block_once_and_a_seek_one_window(monkeypatch):
    for number in range(4):
        write(f"{number}.jsonl.gz", gzip.compress(jsonl({"n": 50 * number + n} for n in range(50))))
    data, reads, read = Shards("*.gz", window=3), [], index.Index.read
    monkeypatch.setattr(index.Index, "read", lambda self, number: reads.append(number) or read(self, number))
    source = Source(data, data.own_order(Order(200, 5)))
    found = [n for step in range(40) for n in source[step].parts[0][0]["n"].tolist()]
    assert sorted(found) == list(range(200)) != found
    assert sorted(reads) == list(range(32))
    reads.clear()
    copy = pickle.loads(pickle.dumps(source))  # as a spawned worker gets it
    assert copy[10**9].parts[0][0]["n"].tolist() == source.order.samples(10**9)
    assert len(reads) <= 3


def test_memory_does_not_grow_with_the_records(monkeypatch):
    monkeypatch.setattr(index, "BLOCK_RECORDS", 1000)

    def peak(lines):
        name = write(f"{lines}.txt", b"some text\n" * lines)
        tracemalloc.start()
        data = Shards(name, window=2)
        source = Source(data, data.own_order(Order(lines, 8)))
        assert [source[step].samples for step in range(0, 4000, 400)] == [8] * 10
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(4000) + 36_000 * 2 > peak(40_000)


def test_two_jobs_at_once_build_one_folder():
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        (folder / "a").write_text("whole")

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda name: (cached("k", [name], build) / "a").read_text(), "xxy"))
    assert found == ["whole"] * 3 and len(builds) == 2


@pytest.mark.parametrize("identity", [1, 2])
def test_what_a_kill_leaves_is_cleared_and_readers_need_no_torch(identity):
    code = """import os, sys, runner.data.shards.records, runner.data.cache as c
assert not {"torch", "pyarrow"} & set(sys.modules)
c.cached("k", [1], lambda folder: ((folder / "half").touch(), os.kill(os.getpid(), 9)))"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    assert list(cache_dir("k").glob("*/half"))
    folder = cached("k", [identity], lambda folder: (folder / "whole").touch())
    assert sorted(cache_dir("k").glob("*/*")) == [folder / "manifest.json", folder / "whole"]


def test_a_cache_that_cannot_be_written_says_how_to_move_it(monkeypatch):
    def full(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(ConfigError, match=r"(?s)No space left.*XDG_CACHE_HOME"):
        cached("k", [], full)
    with pytest.raises(FileNotFoundError):
        cached("k", [], lambda folder: Path("absent").read_text())
    monkeypatch.setenv("XDG_CACHE_HOME", write("a file", b""))
    with pytest.raises(ConfigError, match="XDG_CACHE_HOME"):
        cached("k", [], full)

"""Damage to the caches, changes to their sources, and `runner cache`."""

import gzip
import os
import shutil
import time
from pathlib import Path

import pytest
from filelock import FileLock
from PIL import Image

from runner.data import cache
from runner.data.download import cache_dir
from runner.data.images.pixel_cache import PixelCache
from runner.data.shards import Shards
from runner.data.text.corpus import Corpus
from runner.errors import ConfigError, RunError

LINES = [f"document {number}" for number in range(1000)]
EXPECTED = {"tokens": [token for line in LINES for token in (*line.encode(), 256)][:12_000], "shards": LINES}
LARGE = [("tokens", "train.bin"), ("shards", "copies")]
SMALL = [("tokens", "counts.json"), ("shards", "blocks.npy"), ("shards", "digests.json"), ("tokens", "manifest.json")]


@pytest.fixture(autouse=True)
def source(workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    Path("texts").mkdir()
    Path("texts/a.txt.gz").write_bytes(gzip.compress("\n".join(LINES).encode()))


def read(kind, files="texts/*"):
    if kind == "shards":
        return [record["text"] for record in Shards(files)]
    return [token for tokens, _ in Corpus({"a": {"files": files}}, "bytes", 1000, 0) for token in tokens.tolist()]


def folders(kind):
    return sorted(filter(Path.is_dir, cache_dir(kind).glob("*")))


def spoil(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def age(*paths, days=1):
    for path in paths:
        os.utime(path, (time.time() - days * 86400,) * 2)


@pytest.mark.parametrize("damage", [spoil, Path.unlink, lambda path: os.truncate(path, 9)])
@pytest.mark.parametrize(("kind", "name"), LARGE + SMALL)
def test_a_damaged_entry_is_named_and_built_again(kind, name, damage, caplog):
    read(kind)
    damage(path := folders(kind)[0] / name)
    assert read(kind) == EXPECTED[kind]
    if not (damage is spoil and name == "manifest.json"):  # Then the flipped bit decides what is named.
        assert f"{path} is damaged" in caplog.text


@pytest.mark.parametrize(("kind", "name"), LARGE)
def test_damage_that_leaves_no_timestamp_stops_the_read_and_is_mended_at_the_next_start(kind, name):
    read(kind)
    spoil(path := folders(kind)[0] / name)
    age(path)
    with pytest.raises((RunError, ConfigError), match=f"{path}.*resume the run again"):
        read(kind)
    assert read(kind) == EXPECTED[kind]


@pytest.mark.parametrize(("kind", "name"), LARGE)
def test_a_later_start_hashes_neither_the_source_nor_the_large_files(kind, name, monkeypatch):
    read(kind)
    age(folders(kind)[0] / name)
    hashed, whole = [], cache.file_digest
    monkeypatch.setattr(cache, "file_digest", lambda path: hashed.append(path.name) or whole(path))
    assert read(kind) == EXPECTED[kind] and hashed and not {name, "a.txt.gz"} & set(hashed)


@pytest.mark.parametrize("kind", EXPECTED)
def test_the_same_content_has_one_entry(kind):
    read(kind)
    Path("texts/a.txt.gz").chmod(0o400)
    age("texts/a.txt.gz")
    shutil.copytree("texts", "copy")
    assert read(kind) == read(kind, "copy/*") == EXPECTED[kind] and len(folders(kind)) == 1


def test_a_source_that_changes_while_it_is_read_leaves_no_entry():
    source = Path("texts/a.txt.gz")
    with pytest.raises(ConfigError, match="changed while it was read"):
        cache.cached_from("k", [source], [], lambda folder: source.write_text("other"), [])
    assert not folders("k")


def test_an_image_has_one_entry_whose_every_pixel_is_checked():
    path, image, decoded = Path("texts/a.txt.gz"), Image.new("RGB", (3, 1), "red"), []

    def pixels():
        return PixelCache(True, 1).read(path, None, lambda: decoded.append(1) or (image, True)).tobytes()

    assert pixels() == pixels() and len(decoded) == 1
    age(path)
    assert pixels() == pixels() and len(decoded) == 2
    (entry,) = cache_dir("images").glob("*/*")
    entry.write_bytes(entry.read_bytes()[:8] + b"?" + entry.read_bytes()[9:])
    assert pixels() == image.tobytes() and len(decoded) == 3


def test_the_command_lists_sizes_and_removes_only_what_is_asked_for(cli):
    assert cli("cache", "--json").json() == []
    read("tokens"), read("shards")
    (row,) = cli("cache", "tokens", "--json").json()
    assert row["bytes"] == sum(path.stat().st_size for path in folders("tokens")[0].iterdir())
    assert row["source"] == str(Path("texts").absolute()) and row["name"] in cli("cache").out
    assert "needs a NAME" in cli("cache", "--remove", code=2).err
    assert 'Did you mean "tokens"' in cli("cache", "shards", "token", "--remove", code=2).err
    assert "0 or more" in cli("cache", "--unused=-1", "--remove", code=2).err
    with FileLock(folders("tokens")[0].with_suffix(".lock")):
        assert "was kept" in cli("cache", "tokens", "--remove").out and folders("tokens")
    cli("cache", row["name"], "--remove")
    assert not folders("tokens") and folders("shards") and read("tokens") == EXPECTED["tokens"]


def test_the_command_removes_what_no_run_has_used_and_follows_no_link(cli):
    read("tokens"), read("shards")
    age(*cache_dir("").glob("*/*/*"), days=40)
    read("tokens")
    assert [row["name"][:6] for row in cli("cache", "--unused=30", "--json").json()] == ["shards"]
    cli("cache", "--unused=30", "--remove")
    assert folders("tokens") and not folders("shards")
    (cache_dir("shards") / "link").symlink_to(Path("texts").absolute())
    cli("cache", "--unused=0", "--remove")
    assert cli("cache", "--json").json() == [] and Path("texts/a.txt.gz").exists()

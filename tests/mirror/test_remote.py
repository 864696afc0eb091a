"""The transfers alone, in this process and with made-up files."""

import json
import logging
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import torch

from runner.errors import ConfigError
from runner.mirror.fetching import fetch
from runner.mirror.remote import Remote, Taken
from runner.mirror.uploading import Uploader
from runner.system.files import write_text

RUN = Path("run")


def save(step):
    """A sharded checkpoint in place of the one before, and a folder of shards that is still being written."""
    shutil.rmtree(RUN / "checkpoints", ignore_errors=True)
    for rank in range(2):
        write_text(RUN / f"checkpoints/shards/{step}-ab/{rank}.safetensors", f"{step} {rank}" * 30000)
    for name in ("best.pt", f"model_iter_{step}.pt"):
        torch.save({"shards": {"folder": f"{step}-ab"}}, RUN / "checkpoints" / name)
    write_text(RUN / "run.json", json.dumps({"format": 5, "step": step}))
    whole = content(RUN)
    write_text(RUN / f"checkpoints/shards/{step + 1}-cd/0.safetensors", "half")
    return whole


def content(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and "mirror" not in path.name)
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def fetched(name):
    fetch("mirror", Path(name))
    return content(name)


def test_an_upload_that_is_cut_off_at_any_write_leaves_the_last_whole_state(monkeypatch):
    remote, upload, commit = Remote("mirror"), Remote._upload, Remote._commit
    for cut in count():
        before = save(2 * cut)
        remote.update(RUN)
        after, writes = save(2 * cut + 1), count()

        def failing(write, writes=writes, cut=cut):
            def call(self, *arguments):
                if next(writes) >= cut:
                    if write is upload:  # A file system may keep half a file.
                        write_text(Path("mirror", arguments[1]), "torn")
                    raise OSError("cut off")
                return write(self, *arguments)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(Remote, "_upload", failing(upload))
            patch.setattr(Remote, "_commit", failing(commit))
            try:
                remote.update(RUN)
                break
            except OSError:
                assert fetched(f"cut{cut}") == before
    assert cut == len(after) + 1 and fetched("whole") == after
    Uploader(RUN, "mirror", None).finish()
    assert content("mirror") == after


def test_files_that_the_run_deletes_during_an_upload_still_arrive(monkeypatch):
    expected, upload = save(1), Remote._upload

    def late(self, *arguments):
        shutil.rmtree(RUN / "checkpoints", ignore_errors=True)
        return upload(self, *arguments)

    monkeypatch.setattr(Remote, "_upload", late)
    Remote("mirror").update(RUN)
    assert fetched("copy") == expected


def test_nothing_is_uploaded_twice_nor_any_file_that_runner_did_not_write(monkeypatch):
    expected = save(1)
    write_text(RUN / ".env", "PASSWORD=x")
    Remote("mirror").update(RUN)
    assert fetched("copy") == expected
    monkeypatch.delattr(Remote, "_upload")
    Remote("mirror").update(Path("copy"))
    assert content("mirror") == expected


def test_the_directory_that_a_run_has_moved_from_no_longer_writes():
    save(1)
    (old := Remote("mirror")).update(RUN)
    expected = fetched("moved")
    Remote("mirror").claim(Path("moved"))
    save(2)
    for remote in (old, Remote("mirror")):
        with pytest.raises(Taken, match="continued elsewhere"):
            remote.update(RUN)
    assert content("mirror") == expected


def test_a_deleted_directory_does_not_empty_its_mirror():
    expected = save(1)
    (remote := Remote("mirror")).update(RUN)
    (RUN / "run.json").unlink()
    shutil.rmtree(RUN / "checkpoints")
    remote.update(RUN)
    assert content("mirror") == expected


def test_an_outage_gives_one_warning_and_then_the_mirror_catches_up(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "runner.mirror")
    uploader, turns, states = Uploader(RUN, "mirror", None), count(), []

    def ends_within(_):
        if (turn := next(turns)) < 4:
            states.append(save(turn))
        if turn == 1:
            monkeypatch.setattr(Remote, "read", lambda self: open("absent"))  # noqa: SIM115
        if turn == 4:
            monkeypatch.setattr(Remote, "read", read)
        return turn == 5

    read = Remote.read
    uploader.follow(ends_within)
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]
    assert fetched("copy") == states[-1]


@pytest.mark.parametrize(
    "record",
    [b"", b"\xff\xfe", b"[]", b'{"format": 5}', b'{"format": 5, "token": "a", "files": {"run.json": null}}']
    + [
        json.dumps({"format": 5, "token": "a", "files": {name: {"object": name, "stamp": "1 1", "crc": 0}}}).encode()
        for name in ("../outside", "a/../../outside")
    ],
)
def test_a_damaged_record_is_refused(record):
    Path("mirror").mkdir()
    Path("mirror/mirror.json").write_bytes(record)
    with pytest.raises(ConfigError, match=r"mirror\.json is damaged"):
        fetched("copy")


def test_a_damaged_object_is_named_and_leaves_no_run():
    save(1)
    Remote("mirror").update(RUN)
    Path("mirror/run.json").write_text('{"format": 5, "step": 2}')
    with pytest.raises(ConfigError, match=r"damaged: run\.json"):
        fetched("copy")
    assert not Path("copy/run.json").exists()


def test_a_download_that_the_mirror_has_outgrown_neither_writes_nor_passes_for_current():
    save(1)
    (live := Remote("mirror")).update(RUN)
    fetched("old")
    expected = save(2)
    live.update(RUN)
    with pytest.raises(Taken, match="continued elsewhere"):
        Remote("mirror").update(Path("old"))
    with pytest.raises(ConfigError, match="has changed since old was a copy"):
        fetched("old")
    assert fetched("new") == expected


def test_a_store_that_loses_the_record_in_a_kill_still_has_a_whole_state(s3, monkeypatch):
    url, states = "s3://bucket/run", [save(0)]
    Remote(url).update(RUN)
    for step, cut in enumerate([3, 0, 0, 1, 0, 2, 3], 1):  # A claim writes the record twice, and so does an upload.
        states.append(save(step))
        remote, writes = Remote(url), count()

        def losing(path, content, fs=remote.fs, write=remote.fs.pipe_file, writes=writes, cut=cut):
            if next(writes) != cut:
                return write(path, content)
            with suppress(FileNotFoundError):
                fs.rm_file(path)
            raise OSError("cut off")

        with monkeypatch.context() as patch, pytest.raises(OSError, match="cut off"):
            patch.setattr(remote.fs, "pipe_file", losing)
            remote.update(RUN)
        fetch(url, Path(f"copy{step}"))
        assert content(f"copy{step}") in states

import shutil

import pytest

from tests.support.s3 import Server


@pytest.fixture
def s3(monkeypatch):
    """A server for s3://bucket. A process that the test starts needs its `env`."""
    pytest.importorskip("s3fs")
    if not shutil.which("rclone"):
        pytest.skip("rclone is absent")
    server = Server("server")
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    yield server
    server.stop()


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from runner.data.images.fashion_mnist import DEBIAN
from tests.support.runs import ROOT, record

pytestmark = pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")


@pytest.mark.parametrize(
    ("name", "metric", "pictures"),
    [("dcgan", "val/distance", "val/samples"), ("beta_vae", "val/nats", "samples"), ("byol", "val/accuracy", None)],
)
def test_an_example_trains_as_it_is_and_shows_its_pictures(spawn, monkeypatch, name, metric, pictures):
    shutil.copytree(ROOT / "examples" / name, name, ignore=shutil.ignore_patterns("outputs"))
    monkeypatch.chdir(name)
    command = spawn("debug=smoke", "loader.val_batch_size=256", "hydra.run.dir=run")
    command.wait(0)
    assert "Warning" not in command.output and record("run")["monitor"]["metric"] == metric
    assert record("run")["metrics"][metric] > 0
    assert not pictures or pictures in EventAccumulator("run/tensorboard").Reload().Tags()["images"]

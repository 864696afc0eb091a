import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from runner.data import kept as keeping
from runner.data.images import fashion_mnist
from runner.data.images.fashion_mnist import FashionMNIST
from runner.data.images.torchvision_sets import MNIST
from runner.data.kept import Handover, kept
from tests.data.test_downloads import idx
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="jobs are forked only on Linux")
BASE = ["data=fashion_mnist", "data.root=images", "model.hidden=[8]", "loader.batch_size=8", "trainer.epochs=9"]
BASE += ["trainer.threads=1", "trainer.device=cpu", "logger=none", "data.train._target_=vandal.Inverted"]
VANDAL = """
from runner.data.images import fashion_mnist

read_idx = fashion_mnist.read_idx


def noted(path, dimensions):
    with open("reads", "a") as file:
        print(path.name, file=file)
    return read_idx(path, dimensions)


class Inverted(fashion_mnist.FashionMNIST):
    def __init__(self, split, root, url):
        fashion_mnist.read_idx = noted
        super().__init__(split, root, url)
        fashion_mnist.read_idx = read_idx
        self.tensors[0].neg_().add_(1)
        self.classes.reverse()
"""


def write_images(folder, seed=0):
    random = np.random.default_rng(seed)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in fashion_mnist.SHA256:
        array = random.integers(256, size=(16, 28, 28)) if "images" in name else np.arange(16) % 10
        Path(folder, name).write_bytes(idx(array.astype(np.uint8)))


@pytest.fixture
def as_a_job(monkeypatch):
    """Calls a function as a sweep's job would, and then takes over what it has read, as the sweep does."""
    monkeypatch.setattr(keeping, "_values", {})
    monkeypatch.setattr(keeping, "_own", None)

    def run(work):
        handover = Handover(only_checks=False)
        handover.open()
        result = work()
        handover.receive()
        return result

    return run


def test_a_sweep_reads_its_data_once_and_no_job_sees_what_another_did_to_it(spawn, train):
    write_images("images")
    Path("vandal.py").write_text(VANDAL)
    spawn("-m", *BASE, "optimizer.lr=0.01,0.1", "sweep.prune=halving", "hydra.sweep.dir=sweep").wait(0)
    assert Path("reads").read_text().split() == ["train-images-idx3-ubyte", "train-labels-idx1-ubyte"]
    (weights,) = Path("sweep").glob("*/model.safetensors")
    rate = (0.01, 0.1)[int(weights.parent.name)]
    assert_same_run(weights.parent, train(f"optimizer.lr={rate}", base=BASE))


@pytest.mark.parametrize(("kind", "folder"), [(FashionMNIST, "images"), (MNIST, "images/MNIST/raw")])
def test_changed_files_are_read_again(as_a_job, kind, folder):
    write_images(folder)
    before = as_a_job(lambda: kind("train", "images"))
    pixels = np.full((16, 28, 28), 255, np.uint8)
    file = Path(folder, "train-images-idx3-ubyte")
    modified = file.stat().st_mtime_ns
    file.write_bytes(idx(pixels))
    os.utime(file, ns=(modified, modified + 10**9))  # The clock may not have ticked since the first write.
    after = as_a_job(lambda: kind("train", "images"))
    assert torch.equal(after.tensors[0], torch.ones(16, 1, 28, 28))
    assert after.content_digests() != before.content_digests()


def test_two_datasets_of_one_job_do_not_share_memory(as_a_job):
    write_images("images")
    as_a_job(lambda: FashionMNIST("train", "images"))
    first, second = as_a_job(lambda: [FashionMNIST("train", "images").tensors[0] for _ in range(2)])
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr()


def test_a_value_that_a_kill_cut_short_is_read_again(as_a_job, monkeypatch):
    file = Path("file")
    file.touch()
    with monkeypatch.context() as patch:
        patch.setattr(pickle, "dump", lambda value, to, protocol: to.write(pickle.dumps(value, protocol)[:-100]))
        as_a_job(lambda: kept("key", [file], lambda: np.zeros(100_000)))
    assert as_a_job(lambda: kept("key", [file], lambda: "again")) == "again"
    assert as_a_job(lambda: kept("key", [file], lambda: "a third time")) == "again"

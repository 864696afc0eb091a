import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from runner.data.images import fashion_mnist
from runner.data.images.digits import Digits
from runner.data.images.fashion_mnist import FashionMNIST
from runner.data.images.torchvision_sets import CIFAR10
from runner.errors import ConfigError
from tests.support.runs import record

IMAGES = np.arange(6 * 28 * 28).reshape(6, 28, 28).astype(np.uint8)
LABELS = np.arange(6, dtype=np.uint8)
FILES = {name: IMAGES if "images" in name else LABELS for name in fashion_mnist.SHA256}


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture
def url(tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    for name, array in FILES.items():
        (tmp_path / f"served/{name}.gz").write_bytes(gzip.compress(idx(array)))
        monkeypatch.setitem(fashion_mnist.SHA256, name, hashlib.sha256(idx(array)).hexdigest())
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_files_are_downloaded_once(url):
    FashionMNIST("train", "data", url)
    images, labels = FashionMNIST("train", "data", url=None).tensors
    assert torch.equal(images[:, 0], torch.from_numpy(IMAGES) / 255) and labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(("content", "words"), [(gzip.compress(b"other", mtime=0), "checksum"), (None, "404")])
def test_a_wrong_or_missing_download_is_not_kept(url, content, words):
    served = Path("served/train-images-idx3-ubyte.gz")
    served.write_bytes(content) if content else served.unlink()
    with pytest.raises(ConfigError, match=words):
        FashionMNIST("train", "data", url)
    assert list(Path("data").iterdir()) == []


def test_a_cut_file_is_named():
    Path("train-images-idx3-ubyte").write_bytes(idx(IMAGES)[:-1])
    Path("train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    with pytest.raises(ConfigError, match="train-images-idx3-ubyte is not a whole IDX file"):
        FashionMNIST("train", ".")


@pytest.mark.skipif(not fashion_mnist.DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_copy_is_found():
    images, labels = FashionMNIST("val").tensors
    assert images.shape == (10_000, 1, 28, 28) and labels.bincount().tolist() == [1000] * 10


def test_digits_has_all_1797_images():
    assert (len(Digits("train")), len(Digits("val")), Digits("val").tensors[0].max()) == (1437, 360, 1)


def test_mnist_is_read_by_torchvision(train):
    Path("root/MNIST/raw").mkdir(parents=True)
    for name, array in FILES.items():
        Path("root/MNIST/raw", name).write_bytes(idx(array))
    run = train("data=mnist", "data.root=root", "data.download=false", "model=cnn")
    assert record(run)["facts"]["input_shape"] == [1, 28, 28]
    train("data=cifar10", "data.root=root", "data.download=false", code=2)
    assert "cannot get CIFAR10 in root" in train.result.err


def test_cifar_images_get_their_channels_first(monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    loaded = SimpleNamespace(data=pixels, targets=[1, 0], classes=["a", "b"])
    monkeypatch.setattr("torchvision.datasets.CIFAR10", lambda *_, **__: loaded)
    image, label = CIFAR10("train", ".")[0]
    assert label == 1 and torch.equal(image[2], torch.from_numpy(pixels[0, :, :, 2]) / 255)

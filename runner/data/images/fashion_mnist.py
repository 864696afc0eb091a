"""Fashion-MNIST (Zalando Research, MIT licence), read from its IDX files."""

import gzip
import hashlib
import math
import zlib
from pathlib import Path

import numpy as np

from runner.data.download import cache_dir, download
from runner.data.images.arrays import ImageArrays, Scaled, Split, scale
from runner.data.kept import kept
from runner.errors import ConfigError

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
# Of the unpacked content, since mirrors compress it differently.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


class FashionMNIST(ImageArrays):
    """The validation split is the data set's 10,000 test images."""

    def __init__(self, split: Split, root: str | None = None, url: str | None = None) -> None:
        folder = Path(root).expanduser() if root else DEBIAN if DEBIAN.is_dir() else cache_dir("fashion_mnist")
        prefix = "train" if split == "train" else "t10k"
        files = [_find(folder, f"{prefix}-{name}-ubyte", url) for name in ("images-idx3", "labels-idx1")]

        def read() -> Scaled:
            images, labels = read_idx(files[0], dimensions=3), read_idx(files[1], dimensions=1)
            if len(images) != len(labels):
                raise ConfigError(f"data.root: {folder} has {len(images)} {prefix} images but {len(labels)} labels.")
            return scale(images[:, None], labels, CLASSES)

        self._hold(kept(("FashionMNIST", folder, prefix), files, read))


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    data = _unpacked(path)
    start = 4 + 4 * dimensions
    shape = [int.from_bytes(data[offset : offset + 4]) for offset in range(4, start, 4)]
    if data[:4] != bytes([0, 0, 8, dimensions]) or len(data) != start + math.prod(shape):
        raise ConfigError(f"{path} is not a whole IDX file of bytes. Delete it to have it downloaded again.")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _unpacked(path: Path) -> bytes:
    data = path.read_bytes()
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error):
        return b""  # It fails the checks that follow, which name the file.


def _find(folder: Path, name: str, url: str | None) -> Path:
    packed = folder / f"{name}.gz"
    for path in (folder / name, packed, folder / "FashionMNIST" / "raw" / name):
        if path.is_file():
            return path
    if not url:
        raise ConfigError(f"data.root: {packed} does not exist, and data.url gives no place to download it from.")
    download(f"{url}/{name}.gz", packed, lambda path: hashlib.sha256(_unpacked(path)).hexdigest(), SHA256[name])
    return packed

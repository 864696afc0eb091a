"""Records of blobs, and ways to decode them."""

import torch

from tests.support.parts import blobs


def rows(size, seed=0):
    return [{"x": x.flatten().tolist(), "y": int(y)} for x, y in zip(*blobs(size, seed), strict=True)]


def decode(record, noise=0.1):
    return torch.tensor(record["x"]) + noise * torch.randn(16), record["y"]


class Decoder:
    def __init__(self, noise):
        self.noise = noise

    def __call__(self, record):
        return decode(record, self.noise)

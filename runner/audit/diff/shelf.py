"""The tensors of one step, in files that are named by their content. Equal tensors are one file with one path."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from runner.checkpoint.attributes.encoding import digest
from runner.tensors.sharded import local


def normalized(tensor: Tensor) -> Tensor:
    """A plain copy, in which -0.0 is 0.0: two ways to write one function often differ in that alone."""
    tensor = local(torch.func.debug_unwrap(tensor).detach())
    if tensor.layout != torch.strided:
        return tensor.to_sparse().coalesce()
    copy = tensor.as_subclass(Tensor).clone(memory_format=torch.contiguous_format)
    return copy.add_(0.0) if copy.is_floating_point() and copy.itemsize > 1 else copy


@dataclass
class Shelf:
    folder: Path

    def keep(self, tensor: Tensor) -> Path:
        tensor = normalized(tensor).cpu()
        if not (path := self.folder / digest(tensor).hex()).exists():
            torch.save(tensor, unfinished := self.folder / f"unfinished-{os.getpid()}")  # Other ranks write here too.
            unfinished.replace(path)
        return path


def load(path: Path) -> Tensor:
    return torch.load(path, weights_only=True)

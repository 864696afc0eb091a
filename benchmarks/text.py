"""A GPT on packed text: the bytes of Python's own library."""

import json
import os
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from benchmarks import contenders
from benchmarks.loops import COMPILED, EAGER
from benchmarks.race import race
from benchmarks.workload import Batch, Workload
from runner.data.text.corpus import Corpus
from runner.models.gpt import GPT

PEERS = {"Trainer": contenders.transformers_trainer, "Lightning": contenders.lightning}
GPT2_SMALL = {"vocab_size": 50304, "context": 1024, "width": 768, "depth": 12, "heads": 12}


@dataclass(frozen=True, kw_only=True)
class Text(Workload):
    file: str
    vocab_size: int = 257
    context: int = 64
    width: int = 64
    depth: int = 2
    heads: int = 4
    score_name: ClassVar = "val/code/loss"

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return GPT(self.vocab_size, self.context, self.width, self.depth, self.heads)

    def data(self, split: str = "train") -> TensorDataset:
        """All windows, packed in advance."""
        corpus = Corpus({"code": {"files": self.file}}, "bytes", self.context, val_share=0)
        inputs, targets = (
            torch.stack(side).long() for side in zip(*map(corpus.__getitem__, range(len(corpus))), strict=True)
        )
        return TensorDataset(inputs, targets)

    def optimizer(self, model: nn.Module, **options: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1, **options)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    def score(self, model: nn.Module) -> float:
        """On training windows, evenly apart. runner's own is on held-out ones."""
        device, data = next(model.parameters()).device, self.data()
        windows = [tensor[:: max(len(data) * self.context // 8192, 1)].to(device) for tensor in data.tensors]
        with torch.no_grad():
            return float(self.loss(model.eval(), windows))

    def recipe(self) -> list[str]:
        model = [f"model.{key}={getattr(self, key)}" for key in ("vocab_size", "width", "depth", "heads")]
        data = [f"data.sources.code.files={self.file}", f"data.context={self.context}", "data.val_tokens=8192"]
        optimizer = ["optimizer=adamw", "optimizer.lr=1e-3", "optimizer.weight_decay=0.1"]
        return ["task=language_model", "model=gpt", "data=corpus", *model, *data, *optimizer]


@contextmanager
def library_text(characters: int = 1_000_000) -> Iterator[str]:
    """A JSON Lines file, with a cache of its own."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text(encoding="utf-8") for path in files)[:characters]
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, XDG_CACHE_HOME=scratch):
        documents = (json.dumps({"text": text[start : start + 1000]}) for start in range(0, len(text), 1000))
        Path(scratch, "code.jsonl").write_text("\n".join(documents))
        yield f"{scratch}/code.jsonl"


def gpt(repeats: int, device: str = "cpu") -> None:
    with library_text() as file:
        size = GPT2_SMALL if device == "cuda" else {}
        work = Text("gpt", 130, 10, device=device, batch=8, bf16=device == "cuda", file=file, **size)
        race(work, EAGER | COMPILED | PEERS, repeats)

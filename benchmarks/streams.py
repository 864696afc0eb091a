"""`data=corpus` on large shards: a late resume, peak memory, and windows a second beside Hugging Face's streaming."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from itertools import chain, cycle, islice
from pathlib import Path

_SHARD_MB, _CONTEXT, _BATCH = 20, 1024, 16
_TOKENIZER = "distilbert/distilgpt2"
_TINY = ["experiment=pretrain", "model.width=8", "model.depth=1", "model.heads=1", "trainer.threads=1", "logger=none"]
_TINY += ["trainer.max_tokens=null", "trainer.val_every_steps=1000000", "trainer.device=cpu", "data.val_tokens=4096"]


def streams(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, repeats = Path(scratch), min(repeats, 3)
        _write_shards(folder / "shards", 100)
        _resume(folder, repeats)
        _memory(folder)
        _windows(folder, repeats)


def _write_shards(folder: Path, count: int) -> None:
    """Python's own library in documents of 60 lines, over and over. A number makes each document different."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    lines = [line for path in files for line in path.read_text(encoding="utf-8").splitlines(keepends=True)]
    texts = enumerate(cycle("".join(lines[start : start + 60]) for start in range(0, len(lines), 60)))
    folder.mkdir()
    for shard in range(count):
        with (folder / f"{shard:02}.jsonl").open("w") as file:
            size = 0
            while size < _SHARD_MB * 1e6:
                number, text = next(texts)
                size += file.write(json.dumps({"text": f"# {number}\n{text}"}) + "\n")


def _resume(folder: Path, repeats: int) -> None:
    sources = [_source(folder, "a", "0[0-4]"), _source(folder, "b", "0[5-9]"), "data.context=8", "loader.batch_size=2"]
    for steps in (100, 100_000):
        run = folder / f"resume{steps}"
        measured(folder, *_TINY, *sources, "log.period=1000", f"trainer.max_steps={steps}", f"hydra.run.dir={run}")
        copies = (shutil.copytree(run, f"{run}-{copy}") for copy in range(repeats))
        best = min(measured(folder, "resume", str(copy), f"trainer.max_steps={steps + 1}")[0] for copy in copies)
        print(f"A resume at step {steps:,}, for one more step: {best:.1f} s", flush=True)


def _memory(folder: Path) -> None:
    print("\n| shards | cache | seconds | peak memory, MiB |\n|---|---|---|---|")
    for pattern, size in (("0?", "200 MB"), ("??", "2 GB")):
        shutil.rmtree(folder / "cache")
        for cache in ("cold", "warm"):
            run = [*_TINY, _source(folder, "a", pattern), "trainer.max_steps=2000"]
            seconds, peak = measured(folder, *run, f"hydra.run.dir={tempfile.mkdtemp(dir=folder)}")
            print(f"| {size} | {cache} | {seconds:.1f} | {peak:.0f} |", flush=True)


def _windows(folder: Path, repeats: int) -> None:
    from unittest.mock import patch

    from runner.data.text.corpus import Corpus
    from runner.data.text.tokenizers import load_tokenizer

    files, _ = str(folder / "shards/0[01].jsonl"), load_tokenizer(_TOKENIZER)
    with patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache")):
        began = time.perf_counter()
        corpus = Corpus({"a": {"files": files}}, _TOKENIZER, _CONTEXT, val_share=0)
        first = time.perf_counter() - began
    steps, rates = len(corpus) // _BATCH, {"runner": [], "Hugging Face": []}
    for _ in range(repeats):
        for name, batches in (("runner", _ours(corpus, steps)), ("Hugging Face", _theirs(files))):
            next(batches)  # Its shuffle buffer fills here.
            began = time.perf_counter()
            count = sum(1 for _ in islice(batches, steps // 2))
            rates[name].append(count * _BATCH / (time.perf_counter() - began))
    ours, theirs = map(statistics.median, rates.values())
    whole = len(corpus) / (first + len(corpus) / ours)
    print(f"\nWindows of {_CONTEXT} tokens a second: runner {ours:,.0f}, Hugging Face {theirs:,.0f}")
    print(f"Tokenising {2 * _SHARD_MB} MB took {first:.1f} s. With that, runner's first pass has {whole:,.0f}.")


def _ours(corpus, steps: int) -> Iterator[object]:
    import numpy as np
    import torch

    from runner.loader.choose import choose
    from runner.loader.mixture import MixedOrder, Mixture
    from runner.loader.source import Source

    mixture = Mixture(lambda start, stop: np.ones((stop - start, 1)), 1, _BATCH)
    order = MixedOrder(steps * _BATCH, _BATCH, mixture=mixture, sources=corpus.mixed_sources())
    return choose(Source(corpus, order), torch.device("cpu")).batches(0, steps)


def _theirs(files: str) -> Iterator[object]:
    import torch
    from datasets import load_dataset
    from torch.utils.data import DataLoader
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)

    def pack(batch: dict) -> dict:
        documents = tokenizer(batch["text"], return_attention_mask=False, verbose=False)["input_ids"]
        tokens = list(chain.from_iterable([*document, tokenizer.eos_token_id] for document in documents))
        return {"input_ids": [tokens[n : n + _CONTEXT] for n in range(0, len(tokens) - _CONTEXT + 1, _CONTEXT)]}

    stream = load_dataset("json", data_files=files, split="train", streaming=True).shuffle(seed=0, buffer_size=1000)
    # Its own with_format("torch") is slower than this.
    packed = stream.map(pack, batched=True, remove_columns=["text"])
    return iter(DataLoader(packed, _BATCH, collate_fn=lambda rows: torch.tensor([row["input_ids"] for row in rows])))


def _source(folder: Path, name: str, pattern: str) -> str:
    return f'data.sources.{name}.files="{folder}/shards/{pattern}.jsonl"'


def measured(folder: Path, *arguments: str) -> tuple[float, float]:
    """Its seconds, and its peak memory in MiB."""
    began, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    process = subprocess.Popen([sys.executable, "-m", "runner", *arguments], stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), arguments)
    return time.perf_counter() - began, usage.ru_maxrss / 1024

"""A corpus of two sources whose documents say which they are, and a task that notes the windows that it gets."""

import gzip
import json
import random
from pathlib import Path

from runner.tasks.language_model import LanguageModel

CONTEXT = 16
SMALL_GPT = [
    *("task=language_model", "model=gpt", "model.width=8", "model.depth=1", "model.heads=1", "model.dropout=0.1"),
    *("optimizer=adamw", "loader.batch_size=6", "trainer.threads=1", "trainer.device=cpu", "logger=none"),
]
CORPUS = [
    *SMALL_GPT,
    *("data=corpus", f"data.context={CONTEXT}", "data.val_share=0.2", "+hydra.job.env_set.XDG_CACHE_HOME=cache"),
    *("data.sources.low.files=low/*", "data.sources.up.files=up/*", "data.sources.up.field=body"),
]
WEIGHTS = ["data.sources.low.weight=2", "data.sources.up.weight=1"]
NOTING = [f"task._target_={__name__}.Noting"]


def write_corpus(shards=3, documents=12):
    """`low` has lower-case letters, and `up` capitals. Returns the documents of each."""
    rng, found = random.Random(0), {"low": [], "up": []}
    for name, field, first, opener, suffix in (("low", "text", 97, open, ""), ("up", "body", 65, gzip.open, ".gz")):
        Path(name).mkdir()
        for shard in range(shards):
            texts = [
                "".join(chr(first + rng.randrange(26)) for _ in range(rng.randint(20, 60))) for _ in range(documents)
            ]
            with opener(f"{name}/{shard}.jsonl{suffix}", "wt") as file:
                file.writelines(json.dumps({field: text}) + "\n" for text in texts)
            found[name] += texts
    return found


def as_text(tokens):
    return "".join("|" if token == 256 else chr(token) for token in tokens.tolist())


class Noting(LanguageModel):
    def __call__(self, model, batch, run=None):
        if model.training and run.journal:
            with (run.directory / f"windows{run.group.rank}.txt").open("a") as file:
                file.writelines(f"{run.step} {as_text(window)}\n" for window in batch[0])
        return super().__call__(model, batch)


def windows_of(directory):
    """For each step, its windows on all ranks. A step that was run twice counts once."""
    steps = {}
    for path in Path(directory).glob("windows*.txt"):
        for step, text in map(str.split, path.read_text().splitlines()):
            steps.setdefault(int(step), set()).add(text)
    return [sorted(steps[step]) for step in sorted(steps)]

"""`data=corpus`: the documents of several sources, packed into windows for a language model."""

import logging
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.config.checks import Count, Fraction, NonNegative, Share, read_as
from runner.data.digests import Digests, digest
from runner.data.shards.kinds import kind_of
from runner.data.shards.lines import LINE
from runner.data.shards.records import find_files
from runner.data.text.corpus_tokens import Tokens, TokenSettings, tokenised
from runner.data.text.tokenizers import Tokenizer, load_tokenizer
from runner.errors import ConfigError, suggestion
from runner.protocols import MixedSource, Row
from runner.tasks.conventions import IGNORED

log = logging.getLogger(__name__)
_BLOCK_TOKENS = 2**18
_BLOCKS_REMEMBERED = 4096


@dataclass(frozen=True)
class SourceConfig:
    files: str | Sequence[str]
    field: str = "text"
    weight: NonNegative | Mapping[str, Any] | None = None  # None: the source's size
    separator: str | None = LINE


class Corpus:
    """The windows of every source, one source after another. An item is `context` tokens and the one after each.

    runner draws from the sources by their weights.
    """

    def __init__(
        self, sources: Mapping[str, Any], tokenizer: str = "bytes", context: Count = 256, val_share: Fraction = 0.01
    ) -> None:
        self.tokens_per_sample, self.block = context, max(_BLOCK_TOKENS // context, 1)
        self.entries, loaded = read_sources(sources), load_tokenizer(tokenizer)
        self.stated = {"task": "language_model", "vocab_size": loaded.vocab_size, "context": context}
        self.stated["tokenizer"] = tokenizer
        sides = [_tokenise(name, entry, loaded, val_share, True) for name, entry in self.entries.items()]
        self.streams, self.held_out = [each["train"] for each in sides], [each["val"].documents for each in sides]
        for name, stream in zip(self.entries, self.streams, strict=True):
            if len(stream) <= context:
                raise ConfigError(
                    f"data.sources.{name} has {len(stream):,} tokens to train on, too few for data.context={context}. "
                    "Lower that or data.val_share, or give it more text."
                )
        self.starts = [0, *accumulate((len(stream) - 1) // context for stream in self.streams)]
        self._fetched: set[tuple[int, int]] = set()

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        source = bisect_right(self.starts, range(len(self))[index]) - 1
        stream, window, context = self.streams[source], index % len(self) - self.starts[source], self.tokens_per_sample
        if (block := (source, window // self.block)) not in self._fetched:
            if len(self._fetched) >= _BLOCKS_REMEMBERED:
                self._fetched.clear()
            self._fetched.add(block)
            first = block[1] * self.block * context
            stream.read_ahead(first, min(first + self.block * context, len(stream)))
        return _pair(stream.read(window * context, (window + 1) * context + 1))

    def origin(self, index: int) -> Row:
        source, tokens = list(self.entries)[bisect_right(self.starts, index) - 1], self[index][0].tolist()
        return {"source": source, "text": load_tokenizer(str(self.stated["tokenizer"])).decode(tokens)}

    def mixed_sources(self) -> list[MixedSource]:
        each = zip(self.entries.items(), self.streams, pairwise(self.starts), self.held_out, strict=True)
        return [
            MixedSource(name, entry.weight, start, stop - start, self.block, len(stream), stream.documents, held_out)
            for (name, entry), stream, (start, stop), held_out in each
        ]

    def content_digests(self) -> Digests:
        items = digest(list(self.entries), [stream.digest for stream in self.streams], self.tokens_per_sample)
        return Digests(items, items)

    def facts(self) -> dict[str, Any]:
        return self.stated


class HeldOut:
    """The documents that `Corpus` leaves out of one source. The last window is padded, so no token is lost.

    With more than `max_tokens`, it has windows that are evenly spread over them. A `val_share` of 1 takes them all.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        source: str,
        tokenizer: str = "bytes",
        context: Count = 256,
        val_share: Share = 0.01,
        max_tokens: Count | None = None,
    ) -> None:
        self.tokens_per_sample = context
        sides = _tokenise(source, read_sources(sources)[source], load_tokenizer(tokenizer), val_share)
        self.stream = sides["val"]
        if len(self.stream) < 2:
            raise ConfigError(
                f"data.val_share={val_share} holds out none of the {sides['train'].documents:,} documents of "
                f"data.sources.{source}. Raise it, cut the files into more documents with data.sources.{source}."
                "separator, or do without validation: data.val=null data.val_share=0."
            )
        self.windows = -(-(len(self.stream) - 1) // context)
        self.size = min(self.windows, -(-max_tokens // context)) if max_tokens else self.windows

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        context = self.tokens_per_sample
        start = range(self.size)[index] * self.windows // self.size * context
        tokens, following = _pair(self.stream.read(start, min(start + context + 1, len(self.stream))))
        lacking = (0, context - len(tokens))
        return torch.nn.functional.pad(tokens, lacking), torch.nn.functional.pad(following, lacking, value=IGNORED)

    def content_digests(self) -> Digests:
        return Digests(self.stream.digest, digest(self.stream.digest, self.tokens_per_sample, self.size))


def read_sources(sources: Mapping[str, Any]) -> dict[str, SourceConfig]:
    for name, node in sources.items():
        if isinstance(node, Mapping) and "files" not in node:
            near = suggestion(name, [other for other in sources if other != name])
            raise ConfigError(f"data.sources.{name}.files is missing. Give a pattern. {near if 'Did' in near else ''}")
    entries = {
        name: read_as(f"data.sources.{name}", SourceConfig, node) for name, node in sources.items() if node is not None
    }
    if not entries:
        raise ConfigError("data.sources is empty. Name one and its files: 'data.sources.books.files=\"books/*.txt\"'")
    unweighted = [name for name, entry in entries.items() if entry.weight is None]
    if 0 < len(unweighted) < len(entries):
        raise ConfigError(
            f"data.sources.{unweighted[0]}.weight is missing. Give every source a weight, or none to mix them by size."
        )
    return entries


def _tokenise(
    name: str, entry: SourceConfig, tokenizer: Tokenizer, val_share: float, announce: bool = False
) -> dict[str, Tokens]:
    key = f"data.sources.{name}"
    files = find_files(entry.files, f"{key}.files")
    if announce and entry.separator == LINE and any(kind_of(path) == "text" for path in files):
        log.info(f"{key}: each line of plain text is a document. With {key}.separator=null, each file is one.")
    return tokenised(files, TokenSettings(key, entry.field, entry.separator, val_share, tokenizer))


def _pair(tokens: np.ndarray) -> tuple[Tensor, Tensor]:
    # Two copies, since a task or a collate function may mask one in place.
    return torch.from_numpy(tokens[:-1].astype(np.int64)), torch.from_numpy(tokens[1:].astype(np.int64))

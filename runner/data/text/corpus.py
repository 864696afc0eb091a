"""`data=corpus`: the documents of several sources, packed into windows for a language model."""

import logging
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal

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
Item = tuple[Tensor, Tensor] | dict[str, Tensor]


@dataclass(frozen=True)
class SourceConfig:
    files: str | Sequence[str]
    field: str = "text"
    weight: NonNegative | Mapping[str, Any] | None = None  # None: the source's size
    separator: str | None = LINE


@dataclass(frozen=True)
class _Borders:
    """What marks the border between two documents, and what a window makes of it."""

    start: int | None
    end: int
    is_masked: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer, bos: bool | Literal["auto"], is_masked: bool) -> "_Borders":
        if bos is True and tokenizer.start is None:
            raise ConfigError("data.bos=true, but data.tokenizer puts no start token before a text. Use data.bos=auto.")
        return cls(tokenizer.start if bos else None, tokenizer.end, is_masked)

    def item(self, run: np.ndarray, context: int) -> Item:
        """The window of a run of tokens, the last of which is only a target. A short one is padded."""
        size, places = len(run) - 1, np.arange(context)
        tokens, following = np.zeros(context, np.int64), np.full(context, IGNORED, np.int64)
        tokens[:size], following[:size] = run[:-1], run[1:]
        if self.is_masked or self.start is not None:
            is_last = tokens == self.end
            if self.start is not None:
                is_last &= following == self.start  # OPT starts and ends a text with the same token.
            following[is_last] = IGNORED
        if not self.is_masked:
            return torch.from_numpy(tokens), torch.from_numpy(following)
        positions = places - np.maximum.accumulate(places * np.roll(is_last, 1))
        fields = {"input_ids": tokens, "position_ids": positions, "targets": following}
        return {name: torch.from_numpy(values) for name, values in fields.items()}

    def facts(self) -> dict[str, int]:
        return ({} if self.start is None else {"bos": self.start}) | ({"packed": True} if self.is_masked else {})

    def digest(self, *parts: object) -> str:
        return digest(*parts, "masked") if self.is_masked else digest(*parts)


class Corpus:
    """The windows of every source, one source after another. An item is `context` tokens and the one after each.

    runner draws from the sources by their weights.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        tokenizer: str = "bytes",
        context: Count = 256,
        val_share: Fraction = 0.01,
        bos: bool | Literal["auto"] = False,
        mask_documents: bool = False,
    ) -> None:
        self.tokens_per_sample, self.block = context, max(_BLOCK_TOKENS // context, 1)
        self.entries, loaded = read_sources(sources), load_tokenizer(tokenizer)
        self.stated = {"task": "language_model", "vocab_size": loaded.vocab_size, "context": context}
        self.borders = _Borders.of(loaded, bos, mask_documents)
        self.stated |= {"tokenizer": tokenizer, **self.borders.facts()}
        sides = [_tokenise(*source, loaded, self.borders.start, val_share, True) for source in self.entries.items()]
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

    def __getitem__(self, index: int) -> Item:
        return self.borders.item(self._run(index), self.tokens_per_sample)

    def _run(self, index: int) -> np.ndarray:
        source = bisect_right(self.starts, range(len(self))[index]) - 1
        stream, window, context = self.streams[source], index % len(self) - self.starts[source], self.tokens_per_sample
        if (block := (source, window // self.block)) not in self._fetched:
            if len(self._fetched) >= _BLOCKS_REMEMBERED:
                self._fetched.clear()
            self._fetched.add(block)
            first = block[1] * self.block * context
            stream.read_ahead(first, min(first + self.block * context, len(stream)))
        return stream.read(window * context, (window + 1) * context + 1)

    def origin(self, index: int) -> Row:
        source, tokens = list(self.entries)[bisect_right(self.starts, index) - 1], self._run(index)[:-1].tolist()
        return {"source": source, "text": load_tokenizer(str(self.stated["tokenizer"])).decode(tokens)}

    def mixed_sources(self) -> list[MixedSource]:
        each = zip(self.entries.items(), self.streams, pairwise(self.starts), self.held_out, strict=True)
        return [
            MixedSource(name, entry.weight, start, stop - start, self.block, len(stream), stream.documents, held_out)
            for (name, entry), stream, (start, stop), held_out in each
        ]

    def content_digests(self) -> Digests:
        items = self.borders.digest(
            list(self.entries), [stream.digest for stream in self.streams], self.tokens_per_sample
        )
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
        bos: bool | Literal["auto"] = False,
        mask_documents: bool = False,
    ) -> None:
        self.tokens_per_sample, loaded = context, load_tokenizer(tokenizer)
        self.borders = _Borders.of(loaded, bos, mask_documents)
        sides = _tokenise(source, read_sources(sources)[source], loaded, self.borders.start, val_share)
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

    def __getitem__(self, index: int) -> Item:
        context = self.tokens_per_sample
        start = range(self.size)[index] * self.windows // self.size * context
        return self.borders.item(self.stream.read(start, min(start + context + 1, len(self.stream))), context)

    def content_digests(self) -> Digests:
        return Digests(self.stream.digest, self.borders.digest(self.stream.digest, self.tokens_per_sample, self.size))

    def facts(self) -> dict[str, int]:
        return self.borders.facts()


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
    name: str, entry: SourceConfig, tokenizer: Tokenizer, start: int | None, val_share: float, announce: bool = False
) -> dict[str, Tokens]:
    key = f"data.sources.{name}"
    files = find_files(entry.files, f"{key}.files")
    if announce and entry.separator == LINE and any(kind_of(path) == "text" for path in files):
        log.info(f"{key}: each line of plain text is a document. With {key}.separator=null, each file is one.")
    return tokenised(files, TokenSettings(key, entry.field, entry.separator, val_share, tokenizer, start))

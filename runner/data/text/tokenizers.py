"""From text to tokens and back: by bytes, or by a Hugging Face tokenizer."""

import json
import os
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from runner.data.digests import digest
from runner.errors import ConfigError, first_line, require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BYTES = "bytes"


class Tokenizer(Protocol):
    vocab_size: int
    end: int  # of a document or an answer
    pad: int

    @property
    def digest(self) -> str:
        """Of its content, wherever that lies."""

    @property
    def start(self) -> int | None:
        """The token that it puts before every text, if it does."""

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        """No special token is added, and one that a text spells out stays text."""

    def encode_framed(self, texts: list[str], most: int | None = None) -> list[list[int]]:
        """With the tokens that a classifier expects around a text. Each text is cut so that all are `most` at most."""

    def decode(self, tokens: Sequence[int]) -> str: ...


class Bytes:
    """The bytes of UTF-8, and an end token."""

    vocab_size, end, pad = 257, 256, 256
    digest, start = BYTES, None

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def encode_framed(self, texts: list[str], most: int | None = None) -> list[list[int]]:
        return [tokens[:most] for tokens in self.encode_many(texts)]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token != self.end).decode(errors="replace")


class HuggingFace:
    def __init__(self, own: "PreTrainedTokenizerBase") -> None:
        self.own, self.vocabulary = own, own.get_vocab()
        self.special = {number: token.content for number, token in own.added_tokens_decoder.items() if token.special}
        # A folder with only a model in it gives an empty tokenizer of the model's kind.
        if len(self.vocabulary) <= len(own.added_tokens_decoder) + 1:
            raise ValueError("it has no vocabulary")
        end = own.sep_token_id if own.eos_token_id is None else own.eos_token_id
        if end is None:
            raise ValueError("it has no end token")
        self.vocab_size: int = max(self.vocabulary.values()) + 1
        self.end: int = end
        self.pad: int = end if own.pad_token_id is None else own.pad_token_id

    @cached_property
    def digest(self) -> str:
        if not self.own.is_fast:
            return digest(type(self.own).__name__, sorted(self.vocabulary.items()), self.end)
        content = json.loads(self.own.backend_tokenizer.to_str())
        content |= {"truncation": None, "padding": None}  # Each call changes these.
        return digest(json.dumps(content, sort_keys=True), self.end)

    @cached_property
    def start(self) -> int | None:
        # GPT-2's names a start token and never adds it, so only a trial tells.
        (framed,), (plain,) = self.encode_framed(["a 1"]), self.encode_many(["a 1"])
        is_added = framed[:1] != plain[:1] and framed[0] in (self.own.bos_token_id, self.own.cls_token_id)
        return framed[0] if is_added else None

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return self._encode(texts, add_special_tokens=False, split_special_tokens=True)

    def encode_framed(self, texts: list[str], most: int | None = None) -> list[list[int]]:
        return self._encode(texts, split_special_tokens=True, truncation=most is not None, max_length=most)

    def encode_markup(self, text: str) -> list[int]:
        """What a chat template wrote, in which special tokens are meant as such."""
        return self._encode([text], add_special_tokens=False, split_special_tokens=False)[0]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.own.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def save(self, folder: str | Path) -> None:
        self.own.save_pretrained(folder)

    def _encode(self, texts: list[str], **options: bool | int | None) -> list[list[int]]:
        return self.own(texts, return_attention_mask=False, verbose=False, **options)["input_ids"] if texts else []


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is "bytes", or a Hugging Face name or folder."""
    if name == BYTES:
        return Bytes()
    folder = Path(name).expanduser()
    if not os.path.isdir(folder):
        return _load(name, ())
    files = sorted((file.name, file.stat().st_mtime_ns) for file in folder.iterdir() if file.is_file())
    return _load(str(folder.absolute()), tuple(files))


@lru_cache(maxsize=2)  # Each split, the collate function and the model ask for it.
def _load(name: str, _files: tuple[tuple[str, int], ...]) -> HuggingFace:
    transformers = require("transformers", "huggingface")
    try:
        return HuggingFace(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False))
    except Exception as error:  # Its Rust part raises plain exceptions.
        raise ConfigError(
            f'data.tokenizer: cannot load a tokenizer from "{name}": {first_line(error).rstrip(".")}.\n'
            f"Give {BYTES}, or a Hugging Face name or folder. By default it is model.name."
        ) from error

"""Continuing prompts with a stored language model."""

import logging
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from runner.assembly.experiment import Components
from runner.config.checks import Count, NonNegative, Whole
from runner.data.digests import digest
from runner.data.text.chat import chat_format
from runner.data.text.conversations import Layout, Message
from runner.errors import ConfigError
from runner.inference.texts import Text, read_texts, setting, tokenizer_of
from runner.models.huggingface import positions
from runner.protocols import Row
from runner.system.progress import counted
from runner.tasks.decoding import Decoder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: Count = 100
    temperature: NonNegative = 0.0  # 0: always the likeliest token
    seed: Whole = 0


class _Characters:
    stops: Collection[int] = ()

    def __init__(self, alphabet: Sequence[int]) -> None:
        self.letters = list(map(chr, alphabet))
        self.size, self._numbers = len(alphabet), {letter: number for number, letter in enumerate(self.letters)}

    def encode(self, text: Text) -> list[int]:
        if not (letters := unicodedata.normalize("NFC", str(text.content))):
            raise ConfigError(f"{text.place} is empty. This model needs a character to begin with.")
        if unknown := [letter for letter in letters if letter not in self._numbers]:
            raise ConfigError(f"{text.place} has a character that the model has never seen, {unknown[0]!r}. Remove it.")
        return [self._numbers[letter] for letter in letters]

    def decode(self, prompt: list[int], new: list[int]) -> str:
        return "".join(self.letters[token] for token in new)


class _Tokens:
    def __init__(self, components: Components, is_pretrained: bool) -> None:
        self.tokenizer, template = tokenizer_of(components), components.facts.get("chat_template")
        self.chat = chat_format(self.tokenizer, template) if template else None
        self.size, self.stops = self.tokenizer.vocab_size, self.chat.stops if self.chat else {self.tokenizer.end}
        is_unknown = is_pretrained and not setting(components, "tokenizer")  # The dataset is the user's own.
        start = components.facts.get("bos", self.tokenizer.start if is_unknown else None)
        self.start = [] if start is None else [start]

    def encode(self, text: Text) -> list[int]:
        content = text.content
        if self.chat:
            messages: list[Message] = [{"role": "user", "content": content}] if isinstance(content, str) else content
            return self.chat.prompt(text.place, messages, text.tools)
        # Without a start token, a document begins after the end of the last.
        return self.start + self.tokenizer.encode_many([str(content)])[0] or [self.tokenizer.end]

    def decode(self, prompt: list[int], new: list[int]) -> str:
        # Decoded alone, a continuation may lose the space before its first word.
        start, whole = self.tokenizer.decode(prompt), self.tokenizer.decode(prompt + new)
        return whole[len(start) :] if not self.chat and whole.startswith(start) else self.tokenizer.decode(new)


def generate(
    components: Components,
    device: torch.device,
    paths: list[Path],
    typed: list[str],
    field: str | None,
    sampling: Sampling,
) -> list[Row]:
    facts, model = components.facts, components.model.to(device)
    if "alphabet" not in facts and "tokenizer" not in facts:
        raise ConfigError(
            'predict: the run does not know its tokenizer. Have the training set\'s facts() name it as "tokenizer", '
            "or give the task a predict method."
        )
    is_transformers = hasattr(model, "generation_config")
    is_pretrained = is_transformers and components.blueprint.model.node.get("pretrained", True)
    codec = _Characters(facts["alphabet"]) if "alphabet" in facts else _Tokens(components, is_pretrained)
    fields = field or setting(components, "prompt") or "prompt"
    fields = [fields] if isinstance(fields, str) else fields
    layout = Layout(fields, setting(components, "answer") or "answer", setting(components, "extra_fields") is not False)
    encoding = setting(components, "encoding") or setting(components, "table_encoding")
    texts = read_texts(paths, typed, fields, encoding, layout if "chat_template" in facts else None)
    prompts = [codec.encode(text) for text in texts]
    # Positions that training never reached are only known to weights that came with them.
    window = (positions(model) if is_pretrained else None) or facts.get("context")
    if long := [text.place for text, prompt in zip(texts, prompts, strict=True) if window and len(prompt) > window]:
        log.warning(f"The model sees only the last {window} tokens, and {len(long)} prompts have more: {long[0]}.")
    rows, decoder = [], Decoder(codec.size, codec.stops, window)
    # One at a time: in a batch the rounding differs, and one token that differs changes all after it.
    for index in counted(len(texts), "Generating"):
        text, prompt = texts[index], prompts[index]
        draws = torch.Generator().manual_seed(int(digest(sampling.seed, prompt)[:8], 16))
        [new] = decoder(model, [prompt], [sampling.max_new_tokens], sampling.temperature, draws)
        stop = "end" if len(new) < sampling.max_new_tokens else "length"
        rows.append(text.origin | {"prompt": text.content, "text": codec.decode(prompt, new), "stop": stop})
    return rows

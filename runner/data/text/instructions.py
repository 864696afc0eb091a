"""Prompts with their answers, for a language model that learns the answers only."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from runner.config.checks import Count, Fraction, Whole
from runner.data.digests import Digests, digest, file_digest
from runner.data.images.arrays import Portion
from runner.data.limits import check_file
from runner.data.shards.records import read_records
from runner.data.splitting import Shares, split_indices
from runner.data.text.chat import Plain, Template, chat_format
from runner.data.text.conversations import Message, conversation
from runner.data.text.ragged import Ragged
from runner.data.text.tokenizers import BYTES, load_tokenizer
from runner.errors import ConfigError
from runner.protocols import Row
from runner.system.progress import counted
from runner.tasks.conventions import IGNORED

log = logging.getLogger(__name__)
MAX_MIB = 1024


class Instructions:
    """An item is (tokens, the token after each), with -100 for those that are no part of an answer."""

    def __init__(
        self,
        path: str,
        split: Portion,
        tokenizer: str = BYTES,
        context: Count = 512,
        val_path: str | None = None,
        val_share: Fraction = 0.1,
        seed: Whole = 0,
        prompt: str | Sequence[str] = "prompt",
        answer: str = "answer",
        template: Template = "auto",
        split_by: str | int | None = None,
    ) -> None:
        file = Path(val_path if val_path and split == "val" else path).expanduser()
        check_file(file, MAX_MIB, "a file of instructions")
        is_cut = split != "all" and not val_path
        records, groups = _read(file, prompt, answer, split_by, required=is_cut or split == "train")
        if groups and is_cut:
            indices = Shares(split, val_share, seed=seed).by_group(np.array(groups), f'data.split_by: "{split_by}"')
        else:
            indices = split_indices(len(records), val_share, seed, split if is_cut else "all")
        own, kept = set(indices.tolist()), []
        encoder = load_tokenizer(tokenizer)
        chat = chat_format(encoder, template)
        # Only the training set warns, and it does so for the whole file.
        announce = split == "train" or len(own) == len(records)
        self._places: list[str] = []
        tokens, following, cut, lost = [], [], list[str](), list[str]()
        for index in counted(len(records), f"Tokenising {file.name}"):
            place, messages = records[index]
            for example in chat.examples(place, messages) if announce or index in own else ():
                row = np.array(example.tokens[: context + 1], np.int32)
                scored = np.array(example.scored[1 : context + 1])
                if len(example.tokens) > len(row):
                    (cut if scored.any() else lost).append(place)
                if index in own and scored.any():
                    self._places.append(place)
                    kept.append(index)
                    tokens.append(row[:-1])
                    following.append(np.where(scored, row[1:], IGNORED))
        if own and not tokens:
            raise ConfigError(
                f"data.context: no answer starts within the first {context} tokens, in the {split} part of {file}. "
                "Raise it."
            )
        if announce and (cut or lost):
            log.warning(
                f"data.context={context} is too short for {len(cut) + len(lost)} examples: {len(cut)} are truncated, "
                f"and {len(lost)} are skipped because their answer starts beyond it. One is {(lost or cut)[0]}."
            )
        self._tokens, self._following = Ragged(tokens), Ragged(following)
        # A chat may give an example for each of its answers, and the later ones repeat the earlier.
        chats = self._places if len(set(kept)) < len(kept) else None
        self.groups = [groups[index] for index in kept] if groups else chats
        self.lengths = self._tokens.lengths
        items = digest(self._tokens.digest(), self._following.digest())
        self._digests = Digests(file_digest(file), items, len(own) < len(records))
        self._facts = {"tokenizer": tokenizer, "vocab_size": encoder.vocab_size, "context": context}
        self._facts["chat_template"] = "plain" if isinstance(chat, Plain) else "auto"

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._tokens[index], self._following[index]

    def origin(self, index: int) -> Row:
        text = load_tokenizer(str(self._facts["tokenizer"])).decode(self._tokens[index].tolist())
        return {"input": self._places[index], "text": text}

    def facts(self) -> dict[str, Any]:
        return {"task": "language_model", **self._facts}

    def content_digests(self) -> Digests:
        return self._digests


def _read(
    file: Path, prompt: str | Sequence[str], answer: str, split_by: str | int | None, required: bool
) -> tuple[list[tuple[str, list[Message]]], list[str] | None]:
    """The records, and the group of each if all have one."""
    if not prompt:
        raise ConfigError("data.prompt is empty. Name the field of the prompts.")
    records, unseen = [], set() if isinstance(prompt, str) else set(prompt[1:])
    groups = []
    for place, record in read_records(file):
        where = f"{file}, {place}"
        records.append((where, conversation(where, record, prompt, answer)))
        unseen.difference_update(record)
        if split_by is not None and (group := record.get(str(split_by))) not in (None, ""):
            groups.append(str(group))
        elif split_by is not None and required:
            raise ConfigError(f'{where}: data.split_by needs a value in "{split_by}". Its fields: {", ".join(record)}.')
    if not records:
        raise ConfigError(f"{file} has no records.")
    if unseen:
        raise ConfigError(f'data.prompt: no record of {file} has a field "{min(unseen)}". Leave it out.')
    return records, groups if len(groups) == len(records) else None

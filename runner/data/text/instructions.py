"""Prompts with their answers, for a language model that learns the answers only."""

import copy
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
from runner.data.splitting import Shares, split_indices
from runner.data.tables.names import id_names
from runner.data.text.chat import Plain, Template, Templated, chat_format
from runner.data.text.conversations import Layout
from runner.data.text.instruction_files import MAX_MIB
from runner.data.text.instruction_tokens import Notes, Reading, Tokenised
from runner.data.text.packing import packed, windows_for
from runner.data.text.ragged import Ragged
from runner.data.text.tokenizers import BYTES, load_tokenizer
from runner.errors import ConfigError
from runner.protocols import Row
from runner.tasks.conventions import IGNORED

log = logging.getLogger(__name__)
_NAMED = 20  # unused fields, at most


class Instructions:
    """An item is (tokens, the token after each), with -100 for those that are no part of an answer.

    With `pack`, an item is a window of several examples, as a dict of "input_ids", "position_ids" and "targets".
    """

    unpacked: "Instructions | None" = None  # With `pack`: the same examples, one to an item.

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
        table_encoding: str | None = None,
        extra_fields: bool = True,
        pack: bool = False,
    ) -> None:
        file = Path(val_path if val_path and split == "val" else path).expanduser()
        check_file(file, MAX_MIB, "a file of instructions")
        is_cut = split != "all" and not val_path
        if not prompt:
            raise ConfigError("data.prompt is empty. Name the field of the prompts.")
        layout = Layout((prompt,) if isinstance(prompt, str) else tuple(prompt), answer, extra_fields)
        column = None if split_by is None else str(split_by)
        reading = Reading(layout, table_encoding, column, column is not None and (is_cut or split == "train"))
        encoder, content = load_tokenizer(tokenizer), file_digest(file)
        chat = chat_format(encoder, template)
        examples = Tokenised(file, content, reading, chat)
        records, groups = examples.notes["places"], examples.notes["groups"]
        groups = groups if len(groups) == len(records) else []
        if groups and is_cut:
            indices = Shares(split, val_share, seed=seed).by_group(np.array(groups), f'data.split_by: "{split_by}"')
        else:
            indices = split_indices(len(records), val_share, seed, split if is_cut else "all")
        own, kept = set(indices.tolist()), []
        # Only the training set warns, and it does so for the whole file.
        if announce := split == "train" or len(own) == len(records):
            _name_unused(file, examples.notes, chat, layout)
            if empty := examples.notes["empty"]:
                log.warning(
                    f"{file}: records with an empty answer are skipped, {len(empty)} in all. One is {empty[0]}."
                )
        self._places: list[str] = []
        tokens, following, cut, lost = [], [], list[str](), list[str]()
        for index, whole, is_scored in examples:
            place, row, scored = f"{file}, {records[index]}", whole[: context + 1], is_scored[1 : context + 1]
            if len(whole) > len(row):
                (cut if scored.any() else lost).append(place)
            if index in own and scored.any():
                self._places.append(place)
                kept.append(index)
                tokens.append(row[:-1].copy())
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
        self._digests = Digests(content, items, len(own) < len(records))
        self._facts: dict[str, object] = {"tokenizer": tokenizer, "vocab_size": encoder.vocab_size, "context": context}
        self._facts["chat_template"] = "plain" if isinstance(chat, Plain) else "auto"
        if pack:
            self._pack(context)

    def _pack(self, context: int) -> None:
        self.unpacked, self._windows = copy.copy(self), windows_for(self.lengths, context)
        self.lengths = np.array(
            [self._tokens.lengths[self._windows[n].tolist()].sum() for n in range(len(self._windows))]
        )
        self.groups, self._facts = None, self._facts | {"packed": True}

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor] | dict[str, Tensor]:
        if self.unpacked is None:
            return self._tokens[index], self._following[index]
        return packed([(self._tokens[each], self._following[each]) for each in self._windows[index].tolist()])

    def origin(self, index: int) -> Row:
        examples = [index] if self.unpacked is None else self._windows[index].tolist()
        texts = (load_tokenizer(str(self._facts["tokenizer"])).decode(self._tokens[each].tolist()) for each in examples)
        return {"input": "; ".join(self._places[each] for each in examples), "text": "\n".join(texts)}

    def facts(self) -> dict[str, Any]:
        return {"task": "language_model", **self._facts}

    def content_digests(self) -> Digests:
        return self._digests


def _name_unused(file: Path, notes: Notes, form: Plain | Templated, layout: Layout) -> None:
    plain = "the plain format, which has only roles and contents,"
    writer = plain if isinstance(form, Plain) else "the tokenizer's chat template"
    cure = "To train on one, name it in data.prompt or move it into a message."
    cure += "" if layout.extra_fields else " A new run with data.extra_fields=true reads more of them."
    for names, why in (
        (notes["unread"], f"these fields are not used: %s. {cure}"),
        (notes["unwritten"], f'{writer} leaves out %s. To train on that, use another template or put it in "content".'),
    ):
        if names:
            listed = ", ".join(f'"{name}"' for name in names[:_NAMED]) + (" and more" if names[_NAMED:] else "")
            log.log(logging.INFO if id_names(names) == names else logging.WARNING, f"{file}: {why % listed}")

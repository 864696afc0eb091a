"""A file of instructions as tokens in the cache, before any split or truncation."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np

from runner.data.cache import cached
from runner.data.text.chat import Example, Plain, Templated
from runner.data.text.conversations import Chat, EmptyAnswer, Layout, is_filled, is_scored, text_of
from runner.data.text.instruction_files import instruction_records
from runner.errors import ConfigError
from runner.system.progress import Ticker

_VERSION = 2  # of what is in the cache
_TRIES = 8  # records in which a field must change nothing, to count as one that the template leaves out
_MOST_EMPTY = 0.01  # of the answers. More suggest that the wrong field is read.
_THOUGHTS = "<think>"


@dataclass(frozen=True)
class Reading:
    """What decides the cache's content, apart from the file and the chat format."""

    layout: Layout
    encoding: str | None
    split_by: str | None
    needs_groups: bool


class Notes(TypedDict):
    places: list[str]  # of each record
    groups: list[str]  # of the records that have one
    examples: list[tuple[int, int]]  # each one's record and length
    empty: list[str]  # the places of the records that are skipped for want of an answer
    unread: list[str]  # fields of records
    unwritten: list[str]  # fields that the chat format is given, and leaves out


class Tokenised:
    def __init__(self, file: Path, content: str, reading: Reading, form: Plain | Templated) -> None:
        """`content` is the file's digest."""
        identity = ["instructions", _VERSION, content, file.suffixes, reading, form.identity()]
        self._folder = cached("tokens", identity, partial(_write, file, reading, form), source=str(file.absolute()))
        self.notes: Notes = json.loads((self._folder / "notes.json").read_bytes())

    def __iter__(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each example's record, its tokens, and which of them are scored."""
        with (self._folder / "tokens.bin").open("rb") as file:
            for record, length in self.notes["examples"]:
                stored = np.frombuffer(file.read(4 * length), "<i4")
                yield record, np.maximum(stored, ~stored), stored >= 0


def _write(file: Path, reading: Reading, form: Plain | Templated, folder: Path) -> None:
    notes = Notes(places=[], groups=[], examples=[], empty=[], unread=[], unwritten=[])
    ticker, left_out, unread, unseen = Ticker(), _LeftOut(form), set[str](), set(reading.layout.prompt[1:])
    first_empty: EmptyAnswer | None = None
    with (folder / "tokens.bin").open("wb") as out:
        for place, record in instruction_records(file, reading.layout, reading.encoding):
            where, index = f"{file}, {place}", len(notes["places"])
            try:
                chat = reading.layout.read(where, record)
            except EmptyAnswer as error:
                notes["empty"].append(place)
                first_empty = first_empty or error
                continue
            examples = form.examples(where, chat.messages, chat.tools)
            for tokens, scored in examples:
                row = np.array(tokens, "<i4")
                out.write(np.where(scored, row, ~row).tobytes())  # A token that is not scored is stored inverted.
                notes["examples"].append((index, len(row)))
            notes["places"].append(place)
            if reading.split_by is not None and (group := record.get(reading.split_by)) not in (None, ""):
                notes["groups"].append(str(group))
            elif reading.needs_groups:
                raise ConfigError(
                    f'{where}: data.split_by needs a value in "{reading.split_by}". Its fields: {", ".join(record)}.'
                )
            left_out.add(chat, examples)
            unread.update(chat.unused)
            unseen.difference_update(record)
            ticker.say(f"Tokenising {file.name}: {index + 1:,} records.")
    if first_empty and len(notes["empty"]) > _MOST_EMPTY * len(notes["places"]):
        raise first_empty
    if not notes["places"]:
        raise ConfigError(f"{file} has no records.")
    if unseen:
        raise ConfigError(f'data.prompt: no record of {file} has a field "{min(unseen)}". Leave it out.')
    notes["unread"], notes["unwritten"] = sorted(unread - {reading.split_by}), left_out.names()
    (folder / "notes.json").write_text(json.dumps(notes))


class _LeftOut:
    """Finds what a chat format ignores: the tokens are the same without it."""

    def __init__(self, form: Plain | Templated) -> None:
        self.form, self.tried, self.written = form, Counter[str](), set[str]()

    def add(self, chat: Chat, examples: list[Example]) -> None:
        names = {name for message in chat.messages for name, value in message.items() if is_filled(value)}
        names |= {"tools"} if chat.tools else set()
        names |= {"system"} if chat.messages[0]["role"] == "system" and text_of(chat.messages[0]) else set()
        names |= {_THOUGHTS for message in chat.messages if is_scored(message) and "</think>" in text_of(message)}
        for name in names - {"role", "content", "weight"} - self.written:
            if self.tried[name] < _TRIES:
                self.tried[name] += 1
                if self._without(name, chat) != examples:
                    self.written.add(name)

    def names(self) -> list[str]:
        return sorted(self.tried.keys() - self.written)

    def _without(self, name: str, chat: Chat) -> list[Example] | None:
        messages = [{key: value for key, value in message.items() if key != name} for message in chat.messages]
        if name == "system":
            messages[0]["content"] = ""
        for message in filter(is_scored, messages) if name == _THOUGHTS else ():
            if "</think>" in (text := text_of(message)):
                message["content"] = text[text.rindex("</think>") :]
        try:
            return self.form.examples("", messages, None if name == "tools" else chat.tools)
        except ConfigError:
            return None

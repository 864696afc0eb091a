"""The texts that `predict` is given: as they are, or in files."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.assembly.experiment import Components
from runner.data.shards.kinds import Record, kind_of
from runner.data.tables.names import id_names, output_name, respelt
from runner.data.text.conversations import Layout, Message, Tools, checked_text
from runner.data.text.instruction_files import SHEETS, instruction_records, instruction_sheet, sheet_records
from runner.data.text.text_table import encoded, warn_of_truncation
from runner.data.text.tokenizers import Tokenizer, load_tokenizer
from runner.data.text_files import read_text
from runner.errors import ConfigError, require, suggestion
from runner.protocols import Row
from runner.tasks.conventions import IGNORED

_RECORDS = (".jsonl", ".ndjson")
_TABLES = (*SHEETS, ".parquet", ".pq")
_MAX_MIB = 1024


class Text(NamedTuple):
    origin: Row
    place: str  # for messages
    content: str | list[Message]
    tools: Tools = None


def paths_and_texts(here: Path, entries: Sequence[str | os.PathLike[str]]) -> tuple[list[Path], list[str]]:
    """A string is a path if it ends as a file of texts does, so that a mistyped name is not taken for a prompt."""
    paths, texts = [], []
    for entry in entries:
        if not isinstance(entry, str) or entry.lower().endswith((".txt", *_RECORDS, *_TABLES)):
            if not os.path.exists(path := here / Path(entry).expanduser()):
                hint = " If it is a text, give it as text=." if isinstance(entry, str) else ""
                raise ConfigError(f"{path} does not exist.{hint}")
            paths.append(path)
        elif os.path.isfile(here / entry) and kind_of(Path(entry)) == "json":
            paths.append(here / entry)
        elif os.path.isfile(here / entry):
            raise ConfigError(
                f"predict: is {entry!r} a text, or the file of that name? Give it as text=, or as a Path."
            )
        else:
            texts.append(entry)
    return paths, texts


def read_texts(
    paths: Sequence[Path],
    typed: Sequence[str],
    fields: Sequence[str],
    encoding: str | None,
    chats: Layout | None = None,
    header: bool = True,
) -> list[Text]:
    """Those of the files, then the typed ones. `fields` names the column; further ones are joined to it.

    With `chats`, the files are read as instructions are.
    """
    texts = []
    for path in paths:
        found = [
            Text({"input": str(path), "row": row, **ids}, f"{path}, row {row}", content, tools)
            for row, ids, content, tools in _contents(path, fields, encoding, chats, header)
        ]
        if not found:
            raise ConfigError(f"{path} has no text.")
        texts += found
    return texts + [Text({"input": n}, f"text {n}", checked_text(f"text {n}", text)) for n, text in enumerate(typed)]


def setting(components: Components, name: str) -> Any:
    """An argument of the built-in reader that the run trained with, as this command's overrides leave it."""
    node = components.blueprint.data["train"].node
    return node.get(name) if str(node.get("_target_")).startswith("runner.data.") else None


def tokenizer_of(components: Components) -> Tokenizer:
    name = setting(components, "tokenizer") or components.facts["tokenizer"]
    tokenizer = load_tokenizer(name)
    if tokenizer.vocab_size != (size := components.facts.get("vocab_size", tokenizer.vocab_size)):
        raise ConfigError(
            f"data.tokenizer: {name} has {tokenizer.vocab_size} tokens, and the run's had {size}. Name the run's own."
        )
    return tokenizer


class ToClassify:
    """Items like those of `data=text_table`, so that the run's collate function takes them."""

    def __init__(self, components: Components, paths: Sequence[Path], typed: Sequence[str], field: str | None) -> None:
        field = field or str(setting(components, "text"))
        header = setting(components, "header") is not False or not field.isdecimal()
        self.texts = read_texts(paths, typed, [field], setting(components, "encoding"), header=header)
        as_cells = [unicodedata.normalize("NFC", str(text.content)).strip() for text in self.texts]
        self.collate, context = components.collate, setting(components, "context") or components.facts["context"]
        self._rows, cut = encoded(as_cells, tokenizer_of(components), context)
        if cut:
            warn_of_truncation(context, len(cut), len(self.texts), self.texts[cut[0]].place)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"input_ids": torch.from_numpy(self._rows[index]).long(), "label": IGNORED}

    def origin(self, index: int) -> Row:
        return self.texts[index].origin | {"text": self.texts[index].content}


def _contents(
    path: Path, fields: Sequence[str], encoding: str | None, chats: Layout | None, header: bool
) -> Iterator[tuple[int, Row, str | list[Message], Tools]]:
    suffix = path.suffix.lower()
    if kind_of(path) == "json" or (chats and kind_of(path) == "parquet"):
        for place, record in instruction_records(path, Layout(fields)):
            row, where = int(place.rpartition(" ")[2]), f"{path}, {place}"
            record = dict(zip(respelt(list(record), fields), record.values(), strict=True))
            names = id_names(
                name for name in record if name not in fields and isinstance(record[name], str | int | float)
            )
            ids: Row = {output_name(name, names): str(record[name]) for name in names}
            if chats:
                yield row, ids, *_asked(chats, where, record)
            elif absent := [field for field in fields if field not in record]:
                raise ConfigError(f'{where} has no field "{absent[0]}". {suggestion(absent[0], record)}')
            else:
                yield row, ids, checked_text(f'{where}: "{fields[0]}"', record[fields[0]]), None
    elif suffix in _TABLES:
        require("polars", "tables")
        from runner.data.tables.files import read_sheet
        from runner.data.tables.id_columns import Ids

        sheet = instruction_sheet(path, chats, encoding) if chats else read_sheet(path, fields[:1], encoding, header)
        sheet.columns = dict(zip(respelt(list(sheet.columns), fields), sheet.columns.values(), strict=True))
        kept = Ids(sheet, np.arange(len(sheet.rows)), (), chats.names() if chats else fields)
        for index, (place, record) in enumerate(sheet_records(sheet)):
            joined = "\n\n".join(str(record[name]) for name in fields if record.get(name))
            content, tools = _asked(chats, f"{path}, {place}", record) if chats else (joined, None)
            yield int(sheet.rows[index]), kept[index], content, tools
    elif suffix in (".txt", ""):
        lines = enumerate(read_text(path, _MAX_MIB, encoding).split("\n"), 1)
        yield from ((row, {}, line, None) for row, line in lines if line.strip())
    else:
        raise ConfigError(f"{path}: texts are read from .txt (one on each line), .jsonl, .json, {', '.join(_TABLES)}.")


def _asked(chats: Layout, where: str, record: Record) -> tuple[str | list[Message], Tools]:
    """A lone prompt is given as its text, which is how the output shows it."""
    (first, *later), tools, _ = chats.read(where, record, asks=True)
    is_lone = not later and first == {"role": "user", "content": str(first.get("content"))}
    return str(first["content"]) if is_lone and not record.get("messages") else [first, *later], tools

"""A table of texts and their classes."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from runner.config.checks import Count, Fraction, Whole
from runner.config.settings import Dates
from runner.data.digests import Digests, digest, file_digest
from runner.data.images.arrays import Portion
from runner.data.text.ragged import Ragged
from runner.data.text.tokenizers import BYTES, Tokenizer, load_tokenizer
from runner.errors import ConfigError, require
from runner.protocols import Row

log = logging.getLogger(__name__)
_AT_ONCE = 4096  # texts, whose tokens are Python lists meanwhile


class TextTable:
    """An item is a dict of "input_ids" and the "label". The validation set is given the training set's `classes`."""

    def __init__(
        self,
        path: str,
        split: Portion | Literal["test"],
        text: str | int = "text",
        target: str | int | Sequence[str | int] = "label",
        tokenizer: str = BYTES,
        context: Count = 256,
        val_path: str | None = None,
        val_share: Fraction = 0.2,
        seed: Whole = 0,
        encoding: str | None = None,
        classes: Sequence[str] | None = None,
        split_by: str | int | None = None,
        multilabel: bool = False,
        header: bool | None = True,
        test_share: Fraction = 0,
        split_as: Literal["time", "group"] | None = None,
        dates: Dates = "numbers",
    ) -> None:
        require("polars", "tables")
        from runner.data.tables.columns import Spelling
        from runner.data.tables.dates import is_dates
        from runner.data.tables.files import read_sheet
        from runner.data.tables.id_columns import Ids
        from runner.data.tables.row_split import RowSplit, group_names, refuse_unused_time
        from runner.data.tables.tags import column_names, read_tags
        from runner.data.tables.targets import read_labels

        text, names = str(text), column_names("data.target", target)
        multilabel = multilabel or not isinstance(target, str | int)
        if text in names:
            raise ConfigError(f'data.text and data.target are both "{text}". Name two columns.')
        file = Path(val_path if val_path and split == "val" else path).expanduser()
        by = [] if split_by is None else [str(split_by)]
        if by and by[0] in names:
            raise ConfigError(f'data.split_by and data.target are both "{by[0]}". Name a column of groups.')
        is_cut = split != "all" and not (val_path and split == "val")
        if time := Spelling(None, (), dates) if by and split_as == "time" else None:
            refuse_unused_time(split, val_path, test_share)
        sheet = read_sheet(file, [text, *names, *(by if is_cut else ())], encoding, header)
        groups = group_names(sheet, by[0], required=is_cut) if by and not time else None
        if by and split == "train" and not split_as and is_dates(sheet.columns[by[0]], ()):
            log.info(f'data.split_by: each "{by[0]}" is a group. To hold out the latest rows, set data.split_as=time.')
        self.classes: Sequence[str]
        if multilabel:
            tags = read_tags(sheet, target, classes)
            labels, self.classes = tags.encoded(classes)
            if split == "train":
                tags.announce()
        else:
            labels, self.classes = read_labels(sheet, names[0], classes, ())
        if (labels < 0).any():
            raise ConfigError(
                f"{sheet.where(int(labels.argmin()), names[0])} has no class. Fill it in, or remove the row."
            )
        if len(self.classes) < 2 and not multilabel:
            raise ConfigError(f'data.target: "{target}" has one class, "{self.classes[0]}". Name another column.')
        texts, encoder = sheet.text(text).to_list(), load_tokenizer(tokenizer)
        if not any(texts):
            raise ConfigError(f'data.text: column "{text}" of {file} is empty. Name another.')
        own = np.arange(len(texts))
        if is_cut:
            own = RowSplit(split, 0 if val_path else val_share, test_share, seed).choose(sheet, own, by, time, labels)
        self.groups = None if groups is None else groups[own]
        if split == "train" or len(own) == len(texts):  # Only the training set warns, for the whole file.
            rows, cut = encoded(texts, encoder, context)
            rows = [rows[index] for index in own]
            if cut:
                warn_of_truncation(context, len(cut), len(texts), sheet.where(cut[0], text))
            if "" in texts:
                log.warning(f"{texts.count('')} texts are empty. The first: {sheet.where(texts.index(''), text)}.")
        else:
            rows = encoded([texts[index] for index in own], encoder, context)[0]
        self._tokens, self.targets = Ragged(rows), labels[own]
        self._file, self._rows = str(file), sheet.rows[own]
        self._ids = Ids(sheet, own, (), [text, *names])
        self.lengths = self._tokens.lengths
        self._digests = Digests(file_digest(file), digest(self._tokens.digest(), self.targets), len(own) < len(texts))
        sizes = {"vocab_size": encoder.vocab_size, "context": context, "pad_token": encoder.pad}
        task = "multilabel" if multilabel else "classification"
        self._facts = {"task": task, "classes": self.classes, "tokenizer": tokenizer, **sizes}

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: int) -> dict[str, Any]:
        label = self.targets[index]
        return {"input_ids": self._tokens[index], "label": label if label.ndim else int(label)}

    def origin(self, index: int) -> Row:
        text = load_tokenizer(str(self._facts["tokenizer"])).decode(self._tokens[index].tolist())
        return {"input": self._file, "row": int(self._rows[index]), **self._ids[index], "text": text}

    def facts(self) -> dict[str, Any]:
        return self._facts

    def content_digests(self) -> Digests:
        return self._digests


def encoded(texts: list[str], tokenizer: Tokenizer, context: int) -> tuple[list[np.ndarray], list[int]]:
    """Each text's tokens, and which texts were cut."""
    if context <= len(tokenizer.encode_framed([""])[0]):
        raise ConfigError(f"data.context: {context} leaves no room beside the tokenizer's special tokens. Raise it.")
    rows: list[np.ndarray] = []
    cut = []
    for start in range(0, len(texts), _AT_ONCE):
        for index, tokens in enumerate(tokenizer.encode_framed(texts[start : start + _AT_ONCE]), start):
            if len(tokens) > context:
                cut.append(index)
                tokens = tokenizer.encode_framed([texts[index]], context)[0]
            rows.append(np.array(tokens or [tokenizer.end], np.int32))
    return rows, cut


def warn_of_truncation(context: int, count: int, total: int, first: str) -> None:
    log.warning(f"data.context={context}: {count} of {total} texts are longer, and are truncated. The first: {first}.")

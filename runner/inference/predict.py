"""Applying a stored run's model to new files, to texts, or to inputs in memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.border import read
from runner.build.experiment import Subject, make_dataset
from runner.build.placing import pass_size
from runner.build.splits import target_of
from runner.config.checks import read_as
from runner.errors import ConfigError
from runner.inference.batching import InMemory, can_stack, through_collate
from runner.inference.load import Stored, opened
from runner.loader.order import Order
from runner.loader.source import Source
from runner.protocols import Dataset, InputMembers, Row
from runner.run_dir import RunDir
from runner.system.devices import to_device
from runner.tasks.language_model import LanguageModel

Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Dataset | torch.Tensor
_TEXT_TABLE = "runner.data.language.text_table.TextTable"


def predict(
    stored: Stored,
    inputs: Inputs | None = None,
    text: str | Sequence[str] | None = None,
    field: str | None = None,
    **sampling: float | None,
) -> list[Row]:
    """A row for each result. An input may have several, as an image has boxes, or none."""
    sampling = {name: value for name, value in sampling.items() if value is not None}
    typed = [] if text is None else [text] if isinstance(text, str) else list(text)
    if inputs is None and not typed:
        raise ConfigError("predict has nothing to work on. Give inputs, or text=.")
    if "seed" in sampling and not sampling.get("temperature"):
        raise ConfigError(
            "predict: seed would be ignored, as nothing is drawn without a temperature above 0. Give one."
        )
    names = [] if inputs is None else _names(inputs)
    if names is None and typed:
        raise ConfigError("predict: text= goes with files, not with other inputs. Make two calls.")
    here = Path.cwd()  # An opened run works in its own directory.
    ranks = RunDir(stored.directory).read().get("world_size", 1)
    with opened(stored) as (subject, group), torch.no_grad():
        # One rank's share of the batch is what is known to fit on a device.
        size = subject.settings.loader.val_batch_size or pass_size(subject, ranks)
        if subject.settings.trainer.accumulate == "auto":
            from runner.build.fitting import known_to_fit

            size = known_to_fit(subject, size)
        if _generates(subject):
            from runner.inference.generation import Sampling, generate

            if names is None:
                raise ConfigError("predict: a language model takes prompts. Give strings, or files of them.")
            paths, texts = _paths_and_texts(here, names, typed, field)
            return generate(subject, group.device, paths, texts, field, read_as("predict", Sampling, sampling))
        if subject.bound_task.members.predict is None:
            raise ConfigError(
                "The task has no predict method; docs/extending.md shows how to add it. From Python, call result.model."
            )
        if sampling:
            raise ConfigError(f"predict: {min(sampling)} is for runner's own generation of text. Leave it out.")
        if names is not None and target_of(subject.blueprint.data["train"]) == _TEXT_TABLE:
            from runner.inference.texts import ToClassify

            dataset = ToClassify(subject, *_paths_and_texts(here, names, typed, field), field)
            return _applied(subject, group.device, dataset, read(InputMembers, dataset), size)
        if field is not None:
            raise ConfigError("predict: field is for files of texts, and this run reads none. Leave it out.")
        if typed and (names or subject.collate is None):
            raise ConfigError(
                "predict: this run has no tokenizer, so a text needs data.collate and no files beside it."
            )
        items = _files(subject, here, names) if names else InMemory(typed or inputs)
        return _on_items(subject, group.device, items, size)


def _generates(subject: Subject) -> bool:
    is_language = isinstance(subject.task, LanguageModel) or subject.facts.get("task") == "language_model"
    return is_language and subject.bound_task.members.predict is None


def _names(inputs: Inputs) -> list[str | os.PathLike[str]] | None:
    entries: Sequence[Any] = inputs if isinstance(inputs, list | tuple) else [inputs]
    return list(entries) if entries and all(isinstance(entry, str | os.PathLike) for entry in entries) else None


def _paths_and_texts(
    here: Path, names: list[str | os.PathLike[str]], typed: list[str], field: str | None
) -> tuple[list[Path], list[str]]:
    from runner.inference.texts import paths_and_texts

    paths, texts = paths_and_texts(here, names)
    if paths and texts:
        raise ConfigError(
            f"predict: {paths[0].name!r} reads as a file, and {texts[0]!r} as a text. Give texts as text=."
        )
    if field is not None and not paths:
        raise ConfigError("predict: field names a column of a file, and there is no file. Leave it out.")
    return paths, texts + typed


def _files(subject: Subject, here: Path, names: list[str | os.PathLike[str]]) -> Dataset:
    paths = [here / Path(name).expanduser() for name in names]
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path} does not exist.")
    if "predict" not in subject.blueprint.data:
        raise ConfigError(
            "data.predict, which reads new files, is not defined for this run. docs/extending.md shows how to add it."
        )
    return make_dataset(subject.blueprint.data["predict"], subject.facts, paths, model=subject.model)


def _on_items(subject: Subject, device: torch.device, dataset: Dataset, size: int) -> list[Row]:
    """One tensor is a batch already, and a reader of files may have a collate function of its own."""
    members = read(InputMembers, dataset)
    items = dataset.inputs if isinstance(dataset, InMemory) else dataset
    is_ready = isinstance(items, torch.Tensor | np.ndarray) or (items is dataset and members.collate is not None)
    if subject.collate and not is_ready and (collated := through_collate(subject, items, can_stack(dataset))):
        return _applied(subject, device, items, InputMembers(members.origin, collated), size=1)
    return _applied(subject, device, dataset, members, size)


def _applied(subject: Subject, device: torch.device, dataset: Dataset, members: InputMembers, size: int) -> list[Row]:
    task, model = subject.bound_task, subject.model.to(device)
    if isinstance(subject.task, torch.nn.Module):
        subject.task.to(device)
    assert task.members.predict
    order = Order(len(dataset), size, shuffle=False)
    source, apply = Source(dataset, order, members.collate), task.with_run(task.members.predict)
    results: list[Row | list[Row]] = []
    for step in range(order.steps_per_epoch):
        results += apply(model, to_device(source[step].parts[0][0], device))
    return [
        (members.origin(index) if members.origin else {"input": index}) | found
        for index, result in enumerate(results)
        for found in (result or [{}] if isinstance(result, list) else [result])
    ]

"""Applying a stored run's model to new files, to texts, or to inputs in memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.assembly.data.splits import TEXT_TABLE
from runner.assembly.experiment import Components, make_dataset
from runner.assembly.placing import pass_size
from runner.config.checks import read_as
from runner.errors import ConfigError
from runner.inference.batching import InMemory, can_stack, through_collate
from runner.inference.load import Stored, opened
from runner.introspection.members import read
from runner.loader.order import Order
from runner.loader.source import Source
from runner.protocols import Dataset, InputMembers, Row
from runner.store.run_dir import RunDir
from runner.system.devices import to_device
from runner.tasks.language_model import LanguageModel

Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Dataset | torch.Tensor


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
        raise ConfigError("predict: seed would be ignored, because sampling needs a temperature above 0. Give one.")
    names = [] if inputs is None else _names(inputs)
    if names is None and typed:
        raise ConfigError("predict: text= can be combined with files, but not with other inputs. Make two calls.")
    here = Path.cwd()  # An opened run works in its own directory.
    ranks = RunDir(stored.directory).read().get("world_size", 1)
    with opened(stored) as (components, group), torch.no_grad():
        # One rank's share of the batch is what is known to fit on a device.
        size = components.settings.loader.val_batch_size or pass_size(components, ranks)
        if components.settings.trainer.accumulate == "auto":
            from runner.assembly.fitting import known_to_fit

            size = known_to_fit(components, size)
        if _generates(components):
            from runner.inference.generation import Sampling, generate

            if names is None:
                raise ConfigError("predict: a language model takes prompts. Give strings, or files of them.")
            paths, texts = _paths_and_texts(here, names, typed, field)
            return generate(components, group.device, paths, texts, field, read_as("predict", Sampling, sampling))
        if components.bound_task.members.predict is None:
            raise ConfigError(
                "The task has no predict method. Add predict(model, inputs) to it, or from Python call result.model "
                "yourself."
            )
        if sampling:
            raise ConfigError(f"predict: {min(sampling)} is for runner's own generation of text. Leave it out.")
        if names is not None and components.blueprint.data["train"].target == TEXT_TABLE:
            from runner.inference.texts import ToClassify

            dataset = ToClassify(components, *_paths_and_texts(here, names, typed, field), field)
            return _applied(components, group.device, dataset, read(InputMembers, dataset), size)
        if field is not None:
            raise ConfigError("predict: field is for files of texts, and this run reads none. Leave it out.")
        if typed and (names or components.collate is None):
            raise ConfigError(
                "predict: this run has no tokenizer, so a text needs data.collate and no files beside it."
            )
        items = _files(components, here, names) if names else InMemory(typed or inputs)
        return _on_items(components, group.device, items, size)


def _generates(components: Components) -> bool:
    is_language = isinstance(components.task, LanguageModel) or components.facts.get("task") == "language_model"
    return is_language and components.bound_task.members.predict is None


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


def _files(components: Components, here: Path, names: list[str | os.PathLike[str]]) -> Dataset:
    paths = [here / Path(name).expanduser() for name in names]
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path} does not exist.")
    if "predict" not in components.blueprint.data:
        raise ConfigError(
            "data.predict, which reads new files, is not defined for this run. Give it a `_target_` that takes the "
            "list of paths and returns a data set of inputs."
        )
    return make_dataset(components.blueprint.data["predict"], components.facts, paths, model=components.model)


def _on_items(components: Components, device: torch.device, dataset: Dataset, size: int) -> list[Row]:
    """One tensor is a batch already, and a reader of files may have a collate function of its own."""
    members = read(InputMembers, dataset)
    items = dataset.inputs if isinstance(dataset, InMemory) else dataset
    is_ready = isinstance(items, torch.Tensor | np.ndarray) or (items is dataset and members.collate is not None)
    if components.collate and not is_ready and (collated := through_collate(components, items, can_stack(dataset))):
        return _applied(components, device, items, InputMembers(members.origin, collated), size=1)
    return _applied(components, device, dataset, members, size)


def _applied(
    components: Components, device: torch.device, dataset: Dataset, members: InputMembers, size: int
) -> list[Row]:
    task, model = components.bound_task, components.model.to(device)
    task.to(device)
    assert task.members.predict
    order = Order(len(dataset), size, shuffle=False)
    source = Source(dataset, order, members.collate, seeded_as=components.seeded_as("predict"))
    apply = task.with_run(task.members.predict)
    results: list[Row | list[Row]] = []
    for step in range(order.steps_per_epoch):
        results += apply(model, to_device(source[step].parts[0][0], device))
    return [
        (members.origin(index) if members.origin else {"input": index}) | found
        for index, result in enumerate(results)
        for found in (result or [{}] if isinstance(result, list) else [result])
    ]

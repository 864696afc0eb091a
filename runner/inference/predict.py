"""Applying a stored run's model to new files, to texts, or to inputs in memory."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Union

import numpy as np
import torch

from runner.assembly.data.splits import TEXT_TABLE
from runner.assembly.experiment import Components, make_dataset
from runner.assembly.placing import pass_size
from runner.config.checks import read_as
from runner.errors import ConfigError
from runner.inference.batching import InMemory, can_stack, through_collate
from runner.inference.image_inputs import as_files, has_builtin_reader, image_reader, is_image
from runner.inference.load import Stored, opened
from runner.inference.masks import Masks
from runner.inference.results import Results
from runner.introspection.members import read
from runner.loader.order import Order
from runner.loader.source import Source
from runner.protocols import Dataset, InputMembers, Row
from runner.store.run_dir import RunDir
from runner.system.devices import to_device
from runner.tasks.language_model import LanguageModel

if TYPE_CHECKING:
    from PIL.Image import Image

Inputs = Union[str, os.PathLike[str], Sequence[str | os.PathLike[str]], Dataset, torch.Tensor, "Image"]
_Apply = Callable[[Dataset, InputMembers, int], list[Row]]


class _Request(NamedTuple):
    here: Path  # An opened run works in its own directory.
    inputs: Inputs | None
    names: list[str | os.PathLike[str]] | None  # None: the inputs are in memory
    typed: list[str]
    field: str | None
    sampling: dict[str, float | None]


def predict(
    stored: Stored | Sequence[Stored],
    inputs: Inputs | None = None,
    text: str | Sequence[str] | None = None,
    field: str | None = None,
    *,
    probabilities: bool = False,
    masks: Masks | None = None,
    **sampling: float | None,
) -> list[Row]:
    """A row for each result. An input may have several, as an image has boxes, or none. Several runs give a mean."""
    sampling = {name: value for name, value in sampling.items() if value is not None}
    typed = [] if text is None else [text] if isinstance(text, str) else list(text)
    if inputs is None and not typed:
        raise ConfigError("predict has nothing to work on. Give inputs, or text=.")
    if "seed" in sampling and not sampling.get("temperature"):
        raise ConfigError("predict: seed would be ignored, because sampling needs a temperature above 0. Give one.")
    names = [] if inputs is None else _names(inputs)
    if names is None and typed:
        raise ConfigError("predict: text= can be combined with files, but not with other inputs. Make two calls.")
    request = _Request(Path.cwd(), inputs, names, typed, field, sampling)
    runs, rows, size = [stored] if isinstance(stored, Stored) else stored, [], 0
    with closing(Results([run.directory for run in runs], probabilities, masks)) as results:
        for run in runs:
            ranks = RunDir(run.directory).read().get("world_size", 1)
            with opened(run) as (components, group), torch.no_grad():
                results.check(components, _generates(components))
                size = size or _batch_size(components, ranks)  # The runs' batches must match.
                rows = _turn(components, group.device, results, request, size)
    return rows


def _turn(components: Components, device: torch.device, results: Results, request: _Request, size: int) -> list[Row]:
    """One run's work. The rows come with the last run's."""
    here, inputs, names, typed, field, sampling = request
    apply = partial(_applied, components, device, results)
    if _generates(components):
        from runner.inference.generation import Sampling, generate

        if names is None:
            raise ConfigError("predict: a language model takes prompts. Give strings, or files of them.")
        paths, texts = _paths_and_texts(here, names, typed, field)
        options = read_as("predict", Sampling, sampling)
        return generate(components, device, paths, texts, field, options)
    if components.bound_task.members.predict is None:
        raise ConfigError(
            "The task has no predict method. Add predict(model, inputs) to it, or from Python call "
            "result.model yourself."
        )
    if sampling:
        raise ConfigError(f"predict: {min(sampling)} is for runner's own generation of text. Leave it out.")
    if names is not None and components.blueprint.data["train"].target == TEXT_TABLE:
        from runner.inference.texts import ToClassify

        dataset = ToClassify(components, *_paths_and_texts(here, names, typed, field), field)
        return apply(dataset, read(InputMembers, dataset), size)
    if field is not None:
        raise ConfigError("predict: field is for files of texts, and this run reads none. Leave it out.")
    if typed and (names or components.collate is None):
        raise ConfigError("predict: this run has no tokenizer, so a text needs data.collate and no files beside it.")
    if images := _images(components, inputs):
        with as_files(images) as files:
            results.given = files
            rows = _on_items(components, apply, image_reader(components)(files), size)
        numbers = {str(file): number for number, file in enumerate(files)}
        return [row | {"input": numbers[row["input"]]} if row.get("input") in numbers else row for row in rows]
    results.given = paths = [here / Path(name).expanduser() for name in names or ()]
    return _on_items(components, apply, _files(components, paths) if names else InMemory(typed or inputs), size)


def _batch_size(components: Components, ranks: int) -> int:
    """One rank's share of the batch is what is known to fit on a device."""
    size = components.settings.loader.val_batch_size or pass_size(components, ranks)
    if components.settings.trainer.accumulate == "auto":
        from runner.assembly.fitting import known_to_fit

        return known_to_fit(components, size)
    return size


def _images(components: Components, inputs: Inputs | None) -> "list[Image]":
    """The inputs, if they are PIL images. With the user's own data and collate function, those go to the function."""
    entries = inputs if isinstance(inputs, list | tuple) else [inputs]
    images = [entry for entry in entries if is_image(entry)]
    if components.blueprint.collate and not has_builtin_reader(components):
        return []
    if images and len(images) < len(entries):
        raise ConfigError("predict: PIL images cannot be combined with other inputs. Make two calls.")
    return images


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


def _files(components: Components, paths: list[Path]) -> Dataset:
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path} does not exist.")
    if "predict" not in components.blueprint.data:
        with suppress(ConfigError):
            return image_reader(components)(paths)
        raise ConfigError(
            "data.predict, which reads new files, is not defined for this run. Give it a `_target_` that takes the "
            "list of paths and returns a data set of inputs."
        )
    return make_dataset(components.blueprint.data["predict"], components.facts, paths, model=components.model)


def _on_items(components: Components, apply: _Apply, dataset: Dataset, size: int) -> list[Row]:
    """One tensor is a batch already, and a reader of files may have a collate function of its own."""
    members = read(InputMembers, dataset)
    items = dataset.inputs if isinstance(dataset, InMemory) else dataset
    is_ready = isinstance(items, torch.Tensor | np.ndarray) or (items is dataset and members.collate is not None)
    if components.collate and not is_ready and (collated := through_collate(components, items, can_stack(dataset))):
        return apply(items, InputMembers(members.origin, collated), 1)
    return apply(dataset, members, size)


def _applied(
    components: Components, device: torch.device, results: Results, dataset: Dataset, members: InputMembers, size: int
) -> list[Row]:
    components.model.to(device)
    components.bound_task.to(device)
    order = Order(len(dataset), size, shuffle=False)
    source = Source(dataset, order, members.collate, seeded_as=components.seeded_as("predict"))
    batches = (to_device(source[step].parts[0][0], device) for step in range(order.steps_per_epoch))
    return [
        (members.origin(index) if members.origin else {"input": index}) | found
        for index, result in enumerate(results.of(components, dataset, members, batches))
        for found in (result or [{}] if isinstance(result, list) else [result])
    ]

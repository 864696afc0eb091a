"""Writing a stored run's model as files for inference."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from runner.assembly.experiment import Components, make_dataset
from runner.assembly.trials.probe import Probe
from runner.errors import ConfigError
from runner.inference.description import describe
from runner.inference.exporter import Exporter
from runner.inference.load import Stored, opened
from runner.inference.model_calls import Call
from runner.system.files import atomic


@contextmanager
def with_calls(stored: Stored) -> Iterator[tuple[Components, list[Call | None]]]:
    """The run's model on the CPU, and how its task calls it."""
    with opened(replace(stored, overrides=["trainer.device=cpu", *stored.overrides]), ("val",)) as (components, group):
        if group.device.type != "cpu":
            raise ConfigError("trainer.device: export works on the CPU, so that its files load anywhere. Leave it out.")
        if components.val is None:
            components.val = make_dataset(components.blueprint.data["train"], components.facts, model=components.model)
        # Two sizes of batch, to check that the files take any.
        yield components, [Probe(components, size, group.device).model_inputs() for size in (3, 2)]


def export(stored: Stored, folder: Path, program: bool = False, onnx: bool = False) -> dict[Path, str]:
    """The files written, each with what its check found."""
    stem, written = "best" if stored.best else "model", {}
    with with_calls(stored) as (components, calls):
        merge = components.adapter.merge if components.adapter else None
        exporter = Exporter(components.model, components.bound_task, components.folds(), calls, merge)
        description, beside = exporter.signature() | describe(components), folder / f"{stem}.json"
        for wanted, suffix, write in (
            (True, "safetensors", exporter.safetensors),
            (program, "pt2", exporter.program),
            (onnx, "onnx", exporter.onnx),
        ):
            if wanted:
                path = folder / f"{stem}.{suffix}"
                written[path] = write(path)
                with atomic(beside) as temporary:  # After each file, since the next may fail.
                    content = {"format": 1, "files": exporter.files, **description}
                    temporary.write_text(json.dumps(content, indent=1) + "\n")
    stated = [name for name in ("inputs", "classes", "image", "columns", "alphabet") if description[name]]
    return written | {beside: f"describes {', '.join(stated) or 'only the files'}"}

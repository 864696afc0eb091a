"""Writing a stored run's model as files for inference."""

import json
import logging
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
from runner.store.exports import described, exports_of, note_export
from runner.store.run_dir import RunDir
from runner.system.files import atomic

log = logging.getLogger(__name__)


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
    stem, written, run = "best" if stored.best else "model", {}, RunDir(stored.directory)
    with with_calls(stored) as (components, calls):
        merge = components.adapter.merge if components.adapter else None
        exporter = Exporter(components.model, components.bound_task, components.folds(), calls, merge)
        description, beside = exporter.signature() | describe(components), folder / f"{stem}.json"
        step = step_of(components)
        for wanted, suffix, write in (
            (True, "safetensors", exporter.safetensors),
            (program, "pt2", exporter.program),
            (onnx, "onnx", exporter.onnx),
        ):
            if wanted:
                path = folder / f"{stem}.{suffix}"
                written[path] = write(path)
                note_export(run, [path], step, stored.best)
                with atomic(beside) as temporary:  # After each file, since the next may fail.
                    content = {"format": 1, "step": step, "files": exporter.files, **description}
                    temporary.write_text(json.dumps(content, indent=1) + "\n")
        others = [each for each in exports_of(run) if each.path.with_suffix(".json") == beside]
        if stale := [each for each in others if each.path not in written and each.step != step]:
            log.warning(f"Left from an earlier export, and not of step {step}: {described(stale)}. Export them again.")
    stated = [name for name in ("inputs", "classes", "image", "columns", "alphabet") if description[name]]
    return written | {beside: f"describes {', '.join(stated) or 'only the files'}; the weights are of step {step}"}


def step_of(components: Components) -> int:
    """How many updates the loaded weights have had."""
    assert components.bound_task.run
    return components.bound_task.run.step

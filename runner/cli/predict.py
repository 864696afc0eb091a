"""Apply a run's model to new files, and write one CSV row for each result."""

import json
import os
from pathlib import Path
from typing import Any

from runner.cli.arguments import stored_run_parser
from runner.errors import ConfigError
from runner.files import finite, write_text
from runner.report.spreadsheet import csv_text
from runner.run_dir import RunDir
from runner.terminal import printable


def main(arguments: list[str]) -> int:
    parser = stored_run_parser("predict", __doc__)
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="images, folders of images, or CSV files")
    parser.add_argument("--json", action="store_true", help="write JSON lines, not CSV")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    options = parser.parse_intermixed_args(arguments)
    overrides = [word for word in options.inputs if "=" in word and not os.path.exists(word)]
    paths = [Path(word).absolute() for word in options.inputs if word not in overrides]
    RunDir(options.run).read()
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path} does not exist.")
        if options.output and options.output.exists() and options.output.samefile(path):
            raise ConfigError(f"-o: {options.output} is one of the inputs. Choose another name.")
    rows = _predict(options.run, overrides, options.best, paths)
    if options.json:
        text = "".join(json.dumps(finite(row)) + "\n" for row in rows)
    else:
        columns = list(dict.fromkeys(name for row in rows for name in row))
        text = csv_text(columns, ([row.get(name) for name in columns] for row in rows))
    if options.output:
        write_text(options.output, text)
    else:
        print(printable(text), end="")
    return 0


def _predict(run: str, overrides: list[str], best: bool, paths: list[Path]) -> list[dict[str, Any]]:
    import torch

    from runner.build.experiment import build_dataset
    from runner.build.trainer import pass_size
    from runner.launch.inference import loaded
    from runner.loader.order import Order
    from runner.loader.source import Source, to_device

    with loaded(run, overrides, best, with_val=False) as (subject, group), torch.no_grad():
        node, task = subject.config["data"].get("predict"), subject.task
        if node is None or not hasattr(task, "predict"):
            missing = "data.predict, which reads new files," if node is None else "The task's predict method"
            raise ConfigError(f"{missing} is not defined for this run. docs/extending.md shows how to add it.")
        inputs = build_dataset("data.predict", node, subject.facts, paths, model=subject.model)
        order = Order(len(inputs), pass_size(subject, 1), shuffle=False)
        source, model = (Source(inputs, order, getattr(inputs, "collate", None)), subject.model.to(group.device))
        results = []
        for step in range(order.steps_per_epoch):
            results += task.predict(model, to_device(source[step].parts[0][0], group.device))
    # An input may have several results, as an image has boxes, or none.
    return [
        inputs.origin(index) | found
        for index, result in enumerate(results)
        for found in (result or [{}] if isinstance(result, list) else [result])
    ]

"""Score a run's model, print the metrics as one JSON line, and save them in the run."""

import json
import sys
from pathlib import Path

from runner.cli.arguments import stored_run_parser
from runner.store.run_dir import RunDir
from runner.system.files import finite
from runner.system.terminal import printable


def main(arguments: list[str]) -> int:
    parser = stored_run_parser("eval", __doc__)
    parser.add_argument("overrides", nargs="*", help="config overrides, such as data.root=other or trainer.device=cpu")
    parser.add_argument("--split", choices=("val", "test"), default="val", help="default: val")
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="score all of this file or folder in place of the run's data"
    )
    options = parser.parse_intermixed_args(arguments)
    RunDir(options.run).read()  # A wrong path need not wait for torch.
    from runner.inference.evaluate import save, score
    from runner.inference.load import Stored
    from runner.stats.console import logging_to_console

    stored = Stored(options.run, options.overrides, options.best, code=options.code)
    result = score(stored, options.data, options.split)
    part = "all" if result.data["part"] == "all" else f"the {result.data['part']} split"
    where = result.data["path"] or "the data"
    print(printable(f"Scored {part} of {where}: {result.samples} samples."), file=sys.stderr)
    with logging_to_console(to_stderr=True):
        save(stored, result)
    print(json.dumps(finite(result.metrics) | {"samples": result.samples}))
    return 0

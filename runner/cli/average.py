"""Make a finished run from the mean of several runs' weights, or of a run's last checkpoints, and score it."""

import json
from pathlib import Path

from runner.cli.arguments import add_code_flags, overrides_among, parser_for
from runner.cli.repeats import runs_named
from runner.system.files import finite


def main(arguments: list[str]) -> int:
    parser = parser_for("average", __doc__)
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="runs or sweeps, then overrides such as trainer.device=cpu"
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--last", type=int, metavar="K", help="use each run's last K checkpoints, not its final weights")
    which.add_argument("--best", action="store_true", help="use each run's best checkpoint, not its final weights")
    parser.add_argument(
        "--batches", type=int, metavar="N", help="the most training batches to measure batch norm on; default: 500"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", required=True, help="the new run's directory")
    add_code_flags(parser)
    options = parser.parse_intermixed_args(arguments)
    overrides = overrides_among(options.runs)
    runs = [run for word in options.runs if word not in overrides for run in runs_named(word, options.code)]
    from runner.inference.averaging.average import write_average
    from runner.inference.load import Stored

    stored = [Stored(run, overrides, options.best, code=code) for run, code in runs]
    made = write_average(stored, options.output, options.last, options.batches)
    print(json.dumps(finite(made.read()["metrics"])))
    return 0

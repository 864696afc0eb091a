"""Validate a run's model and print the metrics as one JSON line."""

import json

from runner.cli.arguments import stored_run_parser
from runner.files import finite
from runner.run_dir import RunDir


def main(arguments: list[str]) -> int:
    parser = stored_run_parser("eval", __doc__)
    parser.add_argument("overrides", nargs="*", help="such as data.root=other or trainer.device=cpu")
    options = parser.parse_intermixed_args(arguments)
    RunDir(options.run).read()  # A wrong path need not wait for torch.
    from runner.inference.evaluate import evaluate
    from runner.inference.load import Stored

    metrics = evaluate(Stored(options.run, options.overrides, options.best))
    print(json.dumps(finite(metrics)))
    return 0

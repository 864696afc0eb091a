"""Validate a run's model and print the metrics as one JSON line."""

import json

from runner.cli.arguments import stored_run_parser
from runner.errors import ConfigError
from runner.files import finite
from runner.run_dir import RunDir


def main(arguments: list[str]) -> int:
    parser = stored_run_parser("eval", __doc__)
    parser.add_argument("overrides", nargs="*", help="such as data.root=other or trainer.device=cpu")
    options = parser.parse_intermixed_args(arguments)
    ranks = RunDir(options.run).read().get("world_size", 1)
    from runner.build.trainer import build_validator, pass_size, place
    from runner.engine.unit import Unit
    from runner.launch.inference import loaded

    with loaded(options.run, options.overrides, options.best, with_val=True) as (subject, group):
        if subject.val is None:
            raise ConfigError("data.val is not set for this run. Name data that has it: data=<option>.")
        place(subject, group)
        # One rank's share of the batch is what is known to fit on a device.
        validator = build_validator(subject, Unit(subject.model, subject.task), group, pass_size(subject, ranks))
        try:
            metrics = validator()
        finally:
            validator.loader.close()
    print(json.dumps(finite(metrics)))
    return 0

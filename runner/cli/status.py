"""Show running, stalled and finished runs, with step, loss and time left."""

import json
import os

from runner.cli.arguments import parser_for
from runner.report.status import State, duration, states
from runner.system.terminal import plain_table, printable


def main(arguments: list[str]) -> int:
    parser = parser_for("status", __doc__)
    parser.add_argument("dirs", metavar="DIR", nargs="*", help="runs, sweeps, or folders of them (default: outputs)")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    options = parser.parse_intermixed_args(arguments)
    found = states(options.dirs or filter(os.path.isdir, ["outputs"]))
    if options.json:
        print(json.dumps(list(map(vars, found)), indent=1))
    elif found:
        print(plain_table(["run", "status", "step", "loss", "left", "note"], map(_cells, found)))
    else:
        print(printable(f"No runs in {', '.join(options.dirs or ['outputs'])}."))
    return 0


def _cells(state: State) -> list[object]:
    step = f"{state.step}/{state.total_steps}" if state.total_steps else state.step
    left = None if state.seconds_left is None else duration(state.seconds_left)
    return [state.run, state.status, step, state.loss, left, state.note]

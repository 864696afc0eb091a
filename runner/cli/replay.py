"""Go back to a step of a run: confirm its loss, and show its samples, its layers and what made the loss high."""

import json

from runner.cli.arguments import parser_for
from runner.stats.console import logging_to_console
from runner.store.run_dir import RunDir


def main(arguments: list[str]) -> int:
    parser = parser_for("replay", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run directory, which is not changed")
    parser.add_argument("overrides", nargs="*", help="new callbacks, as callbacks.NAME={_target_:...}")
    parser.add_argument(
        "--step",
        type=lambda text: int(text) if text.isdecimal() else text,
        default="worst",
        metavar="N|worst",
        help="the log's iter; default: worst, the step whose loss stands out most from those before it",
    )
    parser.add_argument("--through", type=int, metavar="M", help="go on through step M, for the new callbacks")
    parser.add_argument("--pdb", action="store_true", help="stop in the task at that step, in Python's debugger")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with all samples and layers")
    options = parser.parse_intermixed_args(arguments)
    RunDir(options.run).read()  # A wrong path need not wait for torch.
    from runner.audit.replay.replay import replay
    from runner.audit.rerun import Past

    with logging_to_console(to_stderr=True):
        found = replay(Past(options.run, options.overrides), options.step, options.through, options.pdb)
    print(json.dumps(found.as_json()) if options.json else found)
    return 0 if found.repeats else 1

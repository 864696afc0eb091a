"""List what differs between two runs, and find the first step and tensor at which they part."""

import json

from runner.cli.arguments import parser_for
from runner.stats.console import logging_to_console
from runner.store.run_dir import RunDir


def main(arguments: list[str]) -> int:
    parser = parser_for("diff", __doc__)
    parser.add_argument("a", metavar="A", help="a run directory, which is not changed")
    parser.add_argument("b", metavar="B", help="the run to compare it with")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with all differences")
    options = parser.parse_args(arguments)
    for directory in (options.a, options.b):
        RunDir(directory).read()  # A wrong path need not wait for torch.
    from runner.audit.diff.search import diff
    from runner.audit.rerun import Past

    with logging_to_console(to_stderr=True):
        found = diff(Past(options.a), Past(options.b))
    print(json.dumps(found.as_json()) if options.json else found)
    return 0 if found.equal else 1

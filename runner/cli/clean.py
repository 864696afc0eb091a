"""Remove the checkpoints of finished and pruned runs. Final and best weights and all records stay."""

import sys

from rich.filesize import decimal

from runner.cli.arguments import add_where, parser_for
from runner.errors import ConfigError, RunError
from runner.report.where import find_matching
from runner.store.run_dir import RunDir
from runner.store.tags import read_tags
from runner.system.terminal import filled_columns, plain_table, printable


def main(arguments: list[str]) -> int:
    parser = parser_for("clean", __doc__)
    parser.add_argument("dirs", metavar="DIR", nargs="+", help="runs, sweeps, or folders of them")
    add_where(parser)
    parser.add_argument("--yes", action="store_true", help="remove the files; without it they are only listed")
    options = parser.parse_intermixed_args(arguments)
    runs = find_matching(options.dirs, options.where)
    stored = [read_tags(run.path) for run in runs]  # A damaged tags.json stops it before it removes any.
    labels = [(" ".join(tags.names), tags.note) for tags in stored]
    from runner.cleaning.needs import Needs
    from runner.cleaning.removal import Cleaner, Cleaning

    needs = Needs(options.dirs)
    for path in needs.unknown:
        print(printable(f"Warning: {path} cannot be read, so it is not known what it needs."), file=sys.stderr)
    cleaner, rows, results, failures = Cleaner(needs, options.yes), [], [], 0
    for run, (tags, note) in zip(runs, labels, strict=True):
        status = run.status
        try:
            result = Cleaning() if status == "deleted" else cleaner.clean(RunDir(run.path))
        except (ConfigError, RunError, OSError, ValueError) as error:
            result, failures = Cleaning(remarks=[str(error)]), failures + 1
        amounts: list[object] = [None, None]
        if result.checkpoints or result.freed:  # Shards alone may be left, by a kill.
            results.append(result)
            amounts = [result.checkpoints, decimal(max(result.freed, 0))]
        rows.append([run.path, status, *amounts, tags, note, "; ".join(result.remarks)])
    print(plain_table(*filled_columns(["run", "status", "checkpoints", "frees", "tags", "note", "remark"], rows)))
    count, freed = sum(each.checkpoints for each in results), decimal(max(sum(each.freed for each in results), 0))
    what = f"{count} checkpoint{'s' * (count != 1)} of {len(results)} run{'s' * (len(results) != 1)}"
    if not results:
        print("Nothing to remove.")
    elif options.yes:
        print(f"Removed {what}, which freed {freed}.")
    else:
        print(f"Removing {what} would free {freed}. Nothing was removed: add --yes to do it.")
    if failures:
        raise RunError(f"{failures} of {len(runs)} runs could not be cleaned. The table says why.")
    return 0

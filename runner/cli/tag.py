"""Put tags or a note on a run, or on the jobs of a sweep. With neither, show those that it has."""

import os
from pathlib import Path

from runner.cli.arguments import parser_for
from runner.config.paths import enclosing_sweep
from runner.errors import ConfigError, suggestion
from runner.report.runs import StoredRun, find_runs
from runner.store.tags import Tags, read_tags, write_tags
from runner.system.terminal import plain_table


def main(arguments: list[str]) -> int:
    parser = parser_for("tag", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run, a sweep, or a folder of them")
    parser.add_argument("names", metavar="NAME", nargs="*", help="the tags to add")
    parser.add_argument("--remove", action="store_true", help="remove these tags")
    parser.add_argument("--note", metavar="TEXT", help="replace the note; an empty TEXT removes it")
    options = parser.parse_intermixed_args(arguments)
    runs = {run.path: read_tags(run.path) for run in _named(options.run) if run.status != "deleted"}
    if options.remove and not options.names:
        raise ConfigError("--remove: name the tags to remove. --note '' removes the note.")
    present = {name for tags in runs.values() for name in tags.names}
    for name in options.names:
        if options.remove and name not in present:
            raise ConfigError(f'--remove: {options.run} has no tag "{name}". {suggestion(name, present)}')
        if not options.remove:
            _check_name(name)
    rows = []
    for path, old in runs.items():
        names = set(old.names) - set(options.names) if options.remove else {*old.names, *options.names}
        tags = Tags(tuple(sorted(names)), old.note if options.note is None else options.note)
        if tags != old:
            write_tags(path, tags)
        rows.append([path, ", ".join(tags.names), tags.note])
    print(plain_table(["run", "tags", "note"], rows))
    return 0


def _named(path: str) -> list[StoredRun]:
    """A job that waits for its turn has no directory yet."""
    sweep = None if os.path.exists(path) else enclosing_sweep(Path(path))
    jobs = [job for job in find_runs([sweep]) if Path(job.path) == Path(path)] if sweep else []
    return [job for job in jobs if job.status != "deleted"] or find_runs([path])


def _check_name(name: str) -> None:
    if not name or name != name.strip() or not name.isprintable():
        raise ConfigError(f"{name!r} cannot be a tag. A tag is one line of text, with no space at either end.")
    if os.path.exists(os.path.join(name, "run.json")) and os.sep in name:  # as from `runner tag sweep/* best`
        raise ConfigError(
            f"{name} is a run, not a tag. Name one run, or the folder that holds them, and then the tags."
        )

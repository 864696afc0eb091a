"""List cached tokens, shard indexes, images and downloads with their sizes and last use, or remove them."""

import json
import time
from datetime import datetime
from typing import TYPE_CHECKING, TypedDict

from rich.filesize import decimal

from runner.cli.arguments import parser_for
from runner.errors import ConfigError, suggestion
from runner.system.terminal import plain_table, printable

if TYPE_CHECKING:
    from runner.data.cache_listing import Entry


class _Row(TypedDict):
    name: str
    bytes: int
    last_use: str
    source: str


def main(arguments: list[str]) -> int:
    parser = parser_for("cache", __doc__)
    parser.add_argument("names", metavar="NAME", nargs="*", help="a name from the list, or a kind such as tokens")
    parser.add_argument("--unused", metavar="DAYS", type=float, help="only what has not been used for so many days")
    parser.add_argument("--remove", action="store_true", help="remove what would be listed")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    options = parser.parse_intermixed_args(arguments)
    if options.unused is not None and not options.unused >= 0:
        raise ConfigError(f"--unused {options.unused:g} is not valid. Give a number of days, 0 or more.")
    if options.remove and not options.names and options.unused is None:
        raise ConfigError("--remove needs a NAME that `runner cache` lists, or --unused DAYS. --unused 0 removes all.")
    from runner.data.download import cache_dir

    found = _chosen(options.names, options.unused)
    done = [entry for entry in found if not options.remove or entry.remove()]
    rows = _rows(done)
    if options.json:
        print(json.dumps(rows, indent=1))
        return 0
    if rows:
        cells = ([row["name"], decimal(row["bytes"]), row["last_use"], row["source"]] for row in rows)
        print(plain_table(["name", "size", "last use", "source"], cells))
    total = decimal(sum(entry.size for entry in done))
    print(printable(f"Removed {total} from {cache_dir('')}." if options.remove else f"{total} in {cache_dir('')}."))
    if len(done) < len(found):
        print("What a job is building now was kept.")
    return 0


def _chosen(names: list[str], unused_days: float | None) -> "list[Entry]":
    from runner.data.cache_listing import entries

    found = [(entry, {entry.name, entry.path.parent.name}) for entry in entries()]
    known = {name for _, own in found for name in own}
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f'The cache has no "{unknown[0]}". {suggestion(unknown[0], sorted(known))}')
    named = [entry for entry, own in found if not names or own.intersection(names)]
    return [entry for entry in named if not unused_days or entry.last_use <= time.time() - unused_days * 86400]


def _rows(found: "list[Entry]") -> list[_Row]:
    rows: dict[str, _Row] = {}
    for entry in found:
        row = rows.setdefault(entry.name, _Row(name=entry.name, bytes=0, last_use="", source=entry.source))
        row["bytes"] += entry.size
        row["last_use"] = max(row["last_use"], datetime.fromtimestamp(entry.last_use).isoformat(" ", "minutes"))
    return sorted(rows.values(), key=lambda row: -row["bytes"])

"""Explain a config key, a group or an option. For any other word, list the entries that mention it."""

import json
import textwrap
from collections.abc import Callable
from difflib import get_close_matches

from runner.cli.arguments import parser_for
from runner.config.reference import Entry, list_keys
from runner.errors import ConfigError

_MOST_LISTED = 30


def main(arguments: list[str]) -> int:
    parser = parser_for("help", __doc__)
    parser.add_argument(
        "words", metavar="KEY", nargs="+", help="such as trainer.accumulate, optimizer=adamw or dropout"
    )
    wanted = " ".join(parser.parse_args(arguments).words).lstrip("+~")
    entries = settable(list_keys())
    if found := _named(wanted, entries) or _named(wanted.partition("=")[0], entries):
        print(
            "\n\n".join(_explained(same) for same in _merged(found, lambda e: (e.key, e.help, e.type, repr(e.default))))
        )
        return 0
    if not (near := _merged(_near(wanted.casefold(), entries), lambda entry: entry.key)):
        raise ConfigError(f'No key or option is named "{wanted}", or mentions it. `runner --cfg job` lists the keys.')
    print("These keys and options are near. `runner help KEY` explains one.\n")
    for entry, *_ in near[:_MOST_LISTED]:
        print(textwrap.shorten(f"{entry.key}: {entry.help}", 118, placeholder=" ..."))
    if more := len(near[_MOST_LISTED:]):
        print(f"... and {more} more.")
    return 0


def settable(entries: list[Entry]) -> list[Entry]:
    """Without the sections that only hold other keys, and the arguments that only repeat another key."""
    parents = {(entry.option, entry.key.rpartition(".")[0]) for entry in entries}
    return [e for e in entries if (e.option, e.key) not in parents and not e.type.startswith("that of ")]


def shown_default(entry: Entry) -> str:
    """As it would be typed in an override."""
    return "none: give a value" if entry.default == "???" else json.dumps(entry.default).replace('"', "")


def _named(name: str, entries: list[Entry]) -> list[Entry]:
    """A key; an option with its keys; a group's options; or the plain keys of a section."""
    return (
        [entry for entry in entries if name in (entry.key, entry.option)]
        or [entry for entry in entries if entry.key.startswith(f"{name}=")]
        or [entry for entry in entries if entry.key.startswith(f"{name}.") and not entry.option]
    )


def _near(word: str, entries: list[Entry]) -> list[Entry]:
    by_name = [entry for entry in entries if word.replace(" ", "_") in entry.key.casefold()]
    names = {name for entry in entries for name in (entry.key, entry.key.rpartition(".")[2])}
    spelled = get_close_matches(word, names, n=3, cutoff=0.75)
    by_spelling = [entry for name in spelled for entry in entries if name in (entry.key, entry.key.rpartition(".")[2])]
    return by_name + by_spelling + [entry for entry in entries if word in entry.help.casefold()]


def _merged(entries: list[Entry], identity: Callable[[Entry], object]) -> list[list[Entry]]:
    """Several options may have the same key."""
    merged: dict[object, list[Entry]] = {}
    for entry in entries:
        merged.setdefault(identity(entry), []).append(entry)
    return list(merged.values())


def _explained(same: list[Entry]) -> str:
    entry = same[0]
    lines = [entry.help]
    if entry.key != entry.option:
        lines.append(f"Value: {entry.type}. Default: {shown_default(entry)}")
        if entry.option:
            lines.append(f"With: {', '.join(str(each.option) for each in same)}")
    return "\n".join(
        [entry.key, *(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="  ") for line in lines)]
    )

"""Writes the generated pages of docs/reference/ from the declarations. `make reference` runs it."""

import argparse
import ast
import inspect
import json
import re
import textwrap
from itertools import groupby
from unittest import mock

import runner
from runner import cli
from runner.cli.help import settable, shown_default
from runner.config.reference import list_keys
from tests.support.runs import ROOT

NOTE = "<!-- Generated from the declarations in the source by `make reference`. Edit those, not this page. -->"


def prose(text):
    """Help text as Markdown: outside code, `<name>`, `*` and `[...]` are meant as they stand."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"([*\[\]]|(?<!\w)_)", r"\\\1", part).replace("<", "&lt;") for part in parts[::2]]
    return "`".join(parts).replace("|", "&#124;")


def table(columns, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows))


def key_table(entries):
    def row(entry):
        default = "required" if entry.default == "???" else f"`{shown_default(entry)}`"
        since = f" Since format {entry.since}." if entry.since > 1 else ""
        return [f"`{entry.key}`", default, f"{prose(entry.help)} *Value:* {prose(entry.type)}.{since}"]

    return table(["Key", "Default", "Meaning"], map(row, entries))


def keys():
    yield "# Config keys"
    yield (
        "These keys exist whichever [options](options.md) you choose. Set one with `key=value`, and look one up with "
        "`runner help KEY`. A *format* is the version of the run directory in which a key first appeared."
    )
    sections = {}
    for entry in settable(list_keys()):
        if not entry.option:
            sections.setdefault(f"`{entry.key.partition('.')[0]}`" if "." in entry.key else "Top level", []).append(
                entry
            )
    for title, entries in sections.items():
        yield from (f"## {title}", key_table(entries))


def options():
    yield "# Options"
    yield "Choose an option with `group=option`, and set its keys with `key=value`. See also the [keys](keys.md)."
    defaults = (ROOT / "conf/config.yaml").read_text()
    entries = [entry for entry in settable(list_keys()) if entry.option]
    for group, in_group in groupby(entries, lambda entry: entry.option.partition("=")[0]):
        yield f"## `{group}`"
        for name, (option, *own) in groupby(in_group, lambda entry: entry.option):
            is_default = f" {name.replace('=', ': ')}\n" in defaults
            targets = [
                f"`{e.key}` is `{json.dumps(e.default).strip(chr(34))}`." for e in own if e.key.endswith("_target_")
            ]
            yield from (f"### `{name}`", " ".join([prose(option.help), *["The default."] * is_default, *targets]))
            if settings := [entry for entry in own if not entry.key.endswith("_target_")]:
                yield key_table(settings)


def parser_of(command):
    class Asked(Exception):
        pass

    def stop(parser, *_):
        raise Asked(parser)

    with mock.patch.multiple(argparse.ArgumentParser, parse_known_args=stop, parse_known_intermixed_args=stop):
        try:
            cli.main([*command.split(), "--help"])
        except Asked as asked:
            return asked.args[0]


def commands():
    yield "# Commands"
    yield "`runner` and `python -m runner` are the same. [Config](config.md#exit-codes) lists the exit codes."
    for command in ("", *cli.COMMANDS):
        parser = parser_of(command)
        rows = []
        for action in parser._actions:
            value = action.metavar or "/".join(action.choices or ()) or action.dest.upper()
            name = ", ".join(action.option_strings) + ("" if action.nargs == 0 else f" {value}")
            if "--help" not in name and action.help != argparse.SUPPRESS:
                text = prose((action.help or "") % vars(action))
                rows.append([f"`{name.strip()}{'...' * (action.nargs in ('*', '+'))}`", text[:1].upper() + text[1:]])
        yield f"## `{f'runner {command}'.strip()}`"
        yield prose(parser.description) if command else "Train a model, or with `--multirun` a sweep of them."
        yield table(["Argument", "Meaning"], rows)


def described(name, thing, level):
    yield f"{'#' * level} `{name}`"
    node = ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]
    if isinstance(node, ast.FunctionDef) and not node.decorator_list:
        arguments = re.split(r", (?![^\[]*\])", re.sub(r"^self(, )?", "", ast.unparse(node.args)))
        inside = ", ".join(arguments) if len(arguments) < 4 else "".join(f"\n    {each}," for each in arguments) + "\n"
        yield f"```py\n{node.name}({inside.replace('=', ' = ')}) -> {ast.unparse(node.returns)}\n```"
    if doc := ast.get_docstring(node):
        yield from map(prose, doc.split("\n\n"))
    if inspect.isclass(thing):
        lines = textwrap.dedent(inspect.getsource(thing)).splitlines()
        fields = [lines[field.lineno - 1].strip() for field in node.body if isinstance(field, ast.AnnAssign)]
        if fields := [field for field in fields if "repr=False" not in field]:
            yield "\n".join(["```py", *fields, "```"])
        for member, found in vars(thing).items():
            function = getattr(found, "fget", None) or getattr(found, "func", found)
            if inspect.isfunction(function) and not member.startswith("_") and not member.endswith("state_dict"):
                yield from described(f"{name.removeprefix('runner.')}.{member}", function, level + 1)


def python_api():
    yield "# Python API"
    yield (
        "The public names of the `runner` package. [Training from Python](python.md) has the rules for `train`, "
        "`resume` and `load`, and [Components](components.md) those for the objects that you write."
    )
    for name in sorted(runner.__all__, key=lambda name: (not name.islower(), name != "train", name)):
        yield from described(f"runner.{name}", getattr(runner, name), 2)


PAGES = {"commands.md": commands, "keys.md": keys, "options.md": options, "python-api.md": python_api}


def page(name):
    title, *blocks = PAGES[name]()
    return "\n\n".join([title, NOTE, *blocks]) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (ROOT / "docs/reference" / name).write_text(page(name))

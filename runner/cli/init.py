"""Write a small project that trains as it is: a model, a data set and their config."""

import os
import shlex
from pathlib import Path

from runner.cli.arguments import parser_for
from runner.errors import ConfigError
from runner.system.terminal import printable

_TEMPLATE = Path(__file__).with_name("template")
_FILES = ("conf/runner.yaml", "conf/model/mine.yaml", "conf/data/mine.yaml", "mine.py")


def main(arguments: list[str]) -> int:
    parser = parser_for("init", __doc__)
    parser.add_argument("directory", metavar="DIR", nargs="?", type=Path, default=Path(), help="default: this one")
    directory = parser.parse_args(arguments).directory
    if taken := [str(directory / name) for name in _FILES if os.path.lexists(directory / name)]:
        raise ConfigError(f"runner init would write over {', '.join(taken)}. Give another directory: runner init DIR")
    try:
        for name in _FILES:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            with (directory / name).open("xb") as file:
                file.write((_TEMPLATE / f"{name}.txt").read_bytes())
            print(printable(f"Wrote {directory / name}"))
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename}: {error.strerror}. Give another directory.") from error
    go_there = "" if directory.samefile(".") else f"cd {shlex.quote(str(directory))} && "
    print(printable(f"To train: {go_there}runner"))
    return 0

"""Write a small project that is ready to train (a model, a data set and their config), or adopt a Hydra project."""

import argparse
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from omegaconf import OmegaConf

from runner.cli.arguments import parser_for
from runner.config.compose import composer
from runner.config.ignored import ignored_files
from runner.config.tree import select
from runner.errors import ConfigError
from runner.system.terminal import printable

_TEMPLATE = Path(__file__).with_name("template")
_FILES = ("conf/runner.yaml", "conf/model/mine.yaml", "conf/data/mine.yaml", "mine.py")


def main(arguments: list[str]) -> int:
    parser = parser_for("init", __doc__)
    parser.add_argument(
        "directory", metavar="DIR", nargs="?", type=Path, default=Path(), help="the project's folder; default: this one"
    )
    parser.add_argument(
        "--adopt",
        action=argparse.BooleanOptionalAction,
        help="use the conf/config.yaml of a Hydra project as runner's config; default: ask if there is one",
    )
    options = parser.parse_args(arguments)
    directory = options.directory
    if options.adopt or (options.adopt is None and _wants_to_adopt(directory)):
        _adopt(directory)
    else:
        _write_example(directory)
    go_there = "" if directory.samefile(".") else f"cd {shlex.quote(str(directory))} && "
    print(printable(f"To train: {go_there}runner"))
    return 0


def _wants_to_adopt(directory: Path) -> bool:
    conf = directory / "conf"
    if os.path.lexists(conf / "runner.yaml") or not ignored_files([str(conf)], None):
        return False
    found = f"{conf / 'config.yaml'} looks like the config of a Hydra project."
    if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(EOFError):
            if input(printable(f"{found} Use it as runner's config? [y/N] ")).strip().lower() in ("y", "yes"):
                return True
    command = "runner init" if directory.samefile(".") else f"runner init {shlex.quote(str(directory))}"
    raise ConfigError(
        f"{found} Nothing was written.\n"
        f"To use it as runner's config: {command} --adopt\n"
        f"To write the example project beside it: {command} --no-adopt"
    )


def _adopt(directory: Path) -> None:
    """A link, and no copy, so that runner and the project's own scripts go on reading one config."""
    theirs, link = directory / "conf/config.yaml", directory / "conf/runner.yaml"
    if not theirs.is_file():
        raise ConfigError(f"--adopt: {theirs} does not exist. For a config elsewhere, train with --config-path.")
    if os.path.lexists(link):
        raise ConfigError(f"--adopt: {link} exists already, and runner reads it. Move it away to adopt {theirs}.")
    try:
        link.symlink_to(theirs.name)
    except OSError as error:
        raise ConfigError(f"Cannot make the link {link}: {error.strerror}. Copy {theirs} to that name.") from error
    print(printable(f"Wrote {link}, a link to {theirs.name}. runner now lays that config over its built-in one."))
    try:
        with composer(home=str(directory)) as hydra:
            config = OmegaConf.to_container(hydra.compose([]))
    except ConfigError as error:
        print(printable(f"Without overrides, that config gives an error: {error}"))
        return
    for key in ("model", "data.train", "task"):
        target = select(config, f"{key}._target_", None)
        if not target:
            print(f"{key} has no `_target_` yet. Add one that names your class or function.")
        elif str(target).startswith("runner."):
            print(printable(f"{key} is runner's built-in {target}. To use your own, give {key} a `_target_`."))
        else:
            print(printable(f"{key} is {target}."))


def _write_example(directory: Path) -> None:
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

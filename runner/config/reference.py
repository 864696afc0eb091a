"""Every config key with its type, default, format and help: what the manual's reference is made from.

An option's file declares its keys in comments. Its first comment describes the option, and a comment after a key is
that key's help. Either may end in `[format N]`, after a type such as `[a number]` where the default does not show it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from omegaconf import OmegaConf

from runner.config.checks import describe
from runner.config.options import CONF
from runner.config.settings import KEYS
from runner.config.tree import select

_LINE = re.compile(r"^( *)(\w+):.*?(?:  # (.*))?$", re.MULTILINE)
_COMMENT = re.compile(r"(.*?)(?: \[(?!format )([^\[\]]+)\])?(?: ?\[format (\d+)\])?")


@dataclass(frozen=True)
class Entry:
    key: str  # such as "trainer.epochs"; or "model=mlp" for an option itself
    type: str  # in words, such as "a whole number of 1 or more"
    default: object  # "???" where the user must give a value
    since: int  # the first format of stored runs that has it
    help: str
    option: str | None = None  # the option that has the key, such as "model=mlp"; None for a plain key


def list_keys() -> list[Entry]:
    """The plain keys, and then each built-in option followed by its own keys."""
    plain = [Entry(name, describe(key.type), key.default, key.since, key.help) for name, key in KEYS.items()]
    return plain + [entry for file in sorted(CONF.glob("*/**/*.yaml")) for entry in _option(file)]


def _option(file: Path) -> Iterator[Entry]:
    text, group = file.read_text(encoding="utf-8"), file.parent.relative_to(CONF).as_posix()
    option = f"{group}={file.stem}"
    summary, _, oldest = _read_comment(next(iter(re.findall(r"^# (?!@)(.*)", text, re.MULTILINE)), ""))
    yield Entry(option, "an option", None, oldest, summary, option)
    if group in ("experiment", "debug", "launcher"):  # These only set keys that are declared elsewhere.
        return
    values = OmegaConf.to_container(OmegaConf.load(file))
    package = [] if text.startswith("# @package _global_") else group.split("/")
    path: list[str] = []
    for indent, name, comment in _LINE.findall(text):
        path[len(indent) // 2 :] = [name]
        default, (help, words, since) = select(values, ".".join(path)), _read_comment(comment)
        if not help and (link := re.fullmatch(r"\$\{([\w.]+)\}", str(default))):
            help, words = f"Takes the value of {link[1]}.", f"that of {link[1]}"
        elif not help and name == "_target_":
            help, words = "The class or function that makes this part from the keys beside it.", "a dotted path"
        words = words or ("a list" if isinstance(default, list) else describe(type(default)))
        yield Entry(".".join(package + path), words, default, max(since, oldest), help, option)


def _read_comment(comment: str) -> tuple[str, str, int]:
    """The help, the type and the format."""
    found = _COMMENT.fullmatch(comment)
    assert found
    return found[1], found[2] or "", int(found[3] or 1)

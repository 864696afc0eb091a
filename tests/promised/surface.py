"""The lists of what runner has promised its users, and how each kind of promise is read from the code.

`python -m tests.promised.surface` adds to the lists what has become public. Nothing is ever taken out of them.
"""

import inspect
import io
import pkgutil
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path

from omegaconf import OmegaConf

import runner
from runner import protocols
from runner.cli import COMMANDS, main
from runner.config.compose import composer
from runner.config.options import CONF
from runner.config.reference import list_keys
from runner.config.tree import flatten, under

HERE = Path(__file__).parent


def read(kind):
    """Each line of a list is a name, and then its arguments, keys or flags."""
    lines = (HERE / f"{kind}.txt").read_text().splitlines()
    return {name: words for name, *words in map(str.split, lines)}


def write(kind, promises):
    (HERE / f"{kind}.txt").write_text("".join(" ".join([name, *promises[name]]) + "\n" for name in sorted(promises)))


def arguments(thing):
    """As in a `def`, with `name=` for one that has a default. Without a signature, it is just "?"."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return ["?"]
    words = []
    for p in parameters:
        if p.kind == p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        words.append(stars + p.name + "=" * (p.default is not p.empty))
    return words


def check_calls(thing, promised):
    """Raise TypeError unless the longest and the shortest call that `promised` allows still mean the same."""
    if promised == ["?"]:
        return
    star = next((n for n, word in enumerate(promised) if word.startswith("*")), len(promised))
    for only_needed in (False, True):
        first, named = (
            [word.rstrip("=") for word in part if word[0] != "*" and not (only_needed and word[-1] == "=")]
            for part in (promised[:star], promised[star:])
        )
        bound = inspect.signature(thing).bind(*first, **{name: name for name in named})
        if moved := [value for name, value in bound.arguments.items() if isinstance(value, str) and value != name]:
            raise TypeError(f"the argument {moved[0]} has another name or place")


def public_names():
    """The package's face with its classes' members, the protocols, and each `_target_` of a built-in option."""
    paths = [f"runner:{name}" for name in runner.__all__]
    for name in runner.__all__:
        members = vars(thing).items() if inspect.isclass(thing := getattr(runner, name)) else ()
        paths += [f"runner:{name}.{m}" for m, v in members if inspect.isfunction(v) or isinstance(v, property)]
    classes = inspect.getmembers(protocols, inspect.isclass)
    paths += [f"runner.protocols:{name}" for name, kind in classes if kind.__module__ == protocols.__name__]
    targets = (str(entry.default) for entry in list_keys() if entry.key.endswith("._target_"))
    paths += [":".join(target.rsplit(".", 1)) for target in targets if target.startswith("runner.")]
    return {path: arguments(pkgutil.resolve_name(path)) for path in paths if not re.search("[.:]_", path)}


def option_keys():
    """The keys that each option gives its group once it is composed, and under "plain" all the plain keys."""
    found = {"plain": [entry.key for entry in list_keys() if entry.option is None]}
    with composer() as hydra:
        for file in CONF.glob("*/*.yaml"):
            group = file.parent.name
            leaves = flatten(OmegaConf.to_container(hydra.compose([f"{group}={file.stem}"])))
            keys = {
                leaf.rsplit(".", n)[0]
                for leaf in leaves
                if not under(leaf, "hydra")
                for n in range(leaf.count(".") + 1)
            }
            found[f"{group}/{file.stem}"] = sorted(
                k for k in keys if group == "experiment" or k.startswith(f"{group}.")
            )
    return found


def command_flags():
    found = {}
    for command, words in ({name: [name, "--help"] for name in COMMANDS} | {"runner": ["--hydra-help"]}).items():
        with redirect_stdout(io.StringIO()) as shown, suppress(SystemExit):
            main(words)
        listed = re.findall(r"(?m)^(?:  )?-\S+(?: ?\S+)*", shown.getvalue())  # the left column of the help
        found[command] = sorted(
            {flag for line in listed for flag in re.findall(r"--[a-z][\w-]*", line.split(" : ")[0])}
        )
    return found


if __name__ == "__main__":
    write("names", read("names") | public_names())
    for kind, found in (("options", option_keys()), ("commands", command_flags())):
        promised = read(kind)
        write(kind, promised | {name: sorted({*words, *promised.get(name, ())}) for name, words in found.items()})

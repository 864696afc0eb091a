"""The user's files that a run uses: those that its config names, and all that they import."""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from runner.store.provenance.copies import digest, read
from runner.store.provenance.importer import Importer, text_run
from runner.store.provenance.own import is_own

# What the same files imported by a computed name in an earlier run of this process. It is not imported twice.
_computed: dict[frozenset[str], set[str]] = {}


@dataclass(frozen=True)
class Used:
    module: str
    source: bytes


def named_in(config: object, key: str = "") -> Iterator[str]:
    """The dotted paths in a config that may lead to a module."""
    if isinstance(config, dict):
        for name, value in config.items():
            yield from named_in(value, name if name in ("_target_", "collate") else "")
    elif isinstance(config, list):
        for value in config:
            yield from named_in(value)
    elif isinstance(config, str) and re.fullmatch(r"\w+(\.\w+)+", config):
        # Another value, such as "train.csv", leads to one only if that has been imported.
        yield from [config] if key or config.rpartition(".")[0] in sys.modules else []


def used_files(importer: Importer, names: Iterable[str]) -> dict[str, Used]:
    """The user's files that `names` import, by real path. Imports inside functions count, as they may run later."""
    used: dict[str, Used] = {}
    seen = {"__main__"}

    def follow(waiting: list[str]) -> None:
        while waiting:
            if (name := waiting.pop()) in seen:
                continue
            seen.add(name)
            for module, path in _files_along(importer, name):
                if path in used:
                    continue
                source = importer.stored_source(path) if path in importer.stored else text_run(module) or read(path)
                if source is not None:
                    used[path] = Used(module, source)
                    waiting += _imports(source, module if path.endswith("__init__.py") else module.rpartition(".")[0])

    follow(list(names))
    computed = _computed.setdefault(frozenset(used), set()) if used else set()
    computed.update(importer.imported.values())
    follow(sorted(computed))
    return used


def code_hash(used: dict[str, Used], objects: str | None) -> str | None:
    """Hashes the modules' names and text but not their paths, so that moving the project changes nothing."""
    lines = sorted(f"{file.module} {digest(file.source)}" for file in used.values()) + ([objects] if objects else [])
    return digest("\n".join(lines).encode()) if lines else None


def _files_along(importer: Importer, dotted: str) -> Iterator[tuple[str, str]]:
    """The user's modules that importing `dotted` would run, found without running any."""
    top, *rest = dotted.split(".")
    spec = (getattr(sys.modules.get(top), "__spec__", None) or importer.find_spec(top)) if top else None
    if spec is None or top == "__main__":
        return
    if spec.origin:
        if not (spec.origin.endswith(".py") and is_own(path := os.path.realpath(spec.origin))):
            return
        yield top, path
    folders = list(spec.submodule_search_locations or ())
    for depth, part in enumerate(rest, 1):
        folders = [os.path.join(folder, part) for folder in folders]
        files = [os.path.realpath(stem + end) for stem in folders for end in (f"{os.sep}__init__.py", ".py")]
        if (file := next((f for f in files if f in importer.stored or os.path.isfile(f)), None)) and is_own(file):
            yield ".".join([top, *rest[:depth]]), file


def _imports(source: bytes, package: str) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError):  # Importing it will say so.
        return
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            yield from (".".join(filter(None, (above, node.module, alias.name))) for alias in node.names)
        elif isinstance(node, ast.If) and re.fullmatch(
            r"__name__ == '__main__'|.*\bTYPE_CHECKING", ast.unparse(node.test)
        ):
            nodes += node.orelse
        else:
            nodes += ast.iter_child_nodes(node)

"""Plain nested config, addressed by dotted keys."""

import re
from collections.abc import Mapping
from typing import Any

ABSENT: Any = object()


def flatten(tree: Any, prefix: str = "", lists: bool = False) -> dict[str, Any]:
    """The leaves of `tree` by dotted key. A list is one leaf unless `lists` is set."""
    if isinstance(tree, dict) and tree:
        items = list(tree.items())
    elif lists and isinstance(tree, list) and tree:
        items = list(enumerate(tree))
    else:
        return {prefix: tree} if prefix else {}
    flat = {}
    for name, value in items:
        flat.update(flatten(value, f"{prefix}.{name}" if prefix else str(name), lists))
    return flat


def select(tree: Any, key: str, default: Any = ABSENT) -> Any:
    for name in key.split("."):
        if not (isinstance(tree, Mapping) and name in tree):
            return default
        tree = tree[name]
    return tree


def put(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set `key`, unless something other than a map stands above it."""
    *parents, name = key.split(".")
    for parent in parents:
        tree = tree.setdefault(parent, {})
        if not isinstance(tree, dict):
            return
    tree[name] = value


def under(key: str, *parents: str) -> bool:
    return any(key == parent or key.startswith(parent + ".") for parent in parents)


def override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def escaped(tree: Any) -> Any:
    """`tree`, with its text protected from being read as interpolations a second time."""
    if isinstance(tree, dict):
        return {key: escaped(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [escaped(value) for value in tree]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", tree) if isinstance(tree, str) else tree

"""Plain nested config, addressed by dotted keys."""

import re
from collections.abc import Callable, Mapping
from typing import Any

ABSENT: Any = object()


def flatten(tree: Any, prefix: str = "", lists: bool = False) -> dict[str, Any]:
    """The leaves of `tree` by dotted key. A list is one leaf unless `lists` is set."""
    if not (isinstance(tree, dict) or (lists and isinstance(tree, list))) or not tree:
        return {prefix: tree} if prefix else {}
    flat = {}
    for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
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


def mapped(tree: Any, change: Callable[[str, Any], object], key: str = "") -> Any:
    """A copy of `tree` with `change(dotted key, value)` in the place of each leaf."""
    if isinstance(tree, dict):
        return {name: mapped(value, change, f"{key}.{name}" if key else str(name)) for name, value in tree.items()}
    if isinstance(tree, list):
        return [mapped(value, change, f"{key}.{index}") for index, value in enumerate(tree)]
    return change(key, tree)


def escaped(tree: Any) -> Any:
    """A copy of resolved config, with each "${" escaped so that OmegaConf does not resolve it again."""
    return mapped(tree, lambda _, leaf: re.sub(r"(\\*)\$\{", r"\1\1\\${", leaf) if isinstance(leaf, str) else leaf)

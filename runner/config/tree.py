"""Plain nested config, addressed by dotted keys."""

import re
from typing import Any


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

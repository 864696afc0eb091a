"""Passing `data.*` keys to the table readers. YAML cannot interpolate them, as a user may own the same names."""

from collections.abc import Mapping
from typing import Any

from runner.config.names import builtin_value
from runner.config.settings import TABLE_KEYS

_TAKEN = {"runner.data.tables.table.Table": TABLE_KEYS, "runner.data.tables.table.Rows": ("header", "missing", "dates")}


def with_table_keys(config: Mapping[str, Any], node: Any) -> Any:
    """`node` is a data set's, or a map of named ones."""
    if not isinstance(node, dict):
        return node
    if "_target_" not in node:
        return {name: with_table_keys(config, entry) for name, entry in node.items()}
    values = {name: builtin_value(config, f"data.{name}") for name in _TAKEN.get(str(node["_target_"]), ())}
    return node | {name: value for name, value in values.items() if value is not None}

"""Arguments that the built-in readers get from outside their own nodes.

YAML cannot interpolate these keys, as a user may own the same names.
"""

from collections.abc import Mapping
from typing import Any

from runner.config.names import builtin_value, table_keys
from runner.config.python_objects import GIVEN

RANGED = tuple(
    f"runner.data.images.{name}"
    for name in ("folder.ImageFolder", "masks.Masks", "files.ImageFiles", "files.SmallImageFiles")
)
_INSTRUCTIONS = "runner.data.text.instructions.Instructions"
_TAGGED = (RANGED[0], "runner.data.text.text_table.TextTable", "runner.data.tables.table.Table")


def with_reader_keys(config: Mapping[str, Any], node: Any) -> Any:
    """`node` is a data set's, or a map of named ones."""
    if not isinstance(node, dict):
        return node
    if "_target_" not in node:
        return {name: with_reader_keys(config, entry) for name, entry in node.items()}
    added = {}
    if node["_target_"] in RANGED and (pixel_range := builtin_value(config, "data.pixel_range")) is not None:
        added["pixel_range"] = pixel_range
    task = config.get("task")
    name = str(task.get("_target_") or task.get(GIVEN)) if isinstance(task, dict) else ""
    if node["_target_"] in _TAGGED and name.rpartition(".")[2] == "Multilabel":
        added["multilabel"] = True
    if node["_target_"] == _INSTRUCTIONS and not builtin_value(config, "data.extra_fields"):
        node = node | {"extra_fields": False}
    values = {name: builtin_value(config, f"data.{name}") for name in table_keys(config, node["_target_"])}
    return added | node | {name: value for name, value in values.items() if value is not None}

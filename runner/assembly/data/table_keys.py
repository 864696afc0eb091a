"""Which readers can honour data.split_by."""

from collections.abc import Mapping
from typing import Any

from runner.config.names import builtin_value, is_own
from runner.config.tree import flatten
from runner.errors import ConfigError

_TABLE, _TEXT_TABLE = "runner.data.tables.table.Table", "runner.data.text.text_table.TextTable"
_INSTRUCTIONS, _IMAGES = "runner.data.text.instructions.Instructions", "runner.data.images.folder.ImageFolder"


def group_column(config: Mapping[str, Any]) -> dict[str, str | int]:
    """The argument for a reader of images. Runs from before data.keep_groups were split without it."""
    column = builtin_value(config, "data.split_by")
    return {"split_by": column} if column is not None and builtin_value(config, "data.keep_groups") else {}


def check_split_by(config: Mapping[str, Any], train: Any) -> None:
    """Refuse a data.split_by that the training set's node cannot honour."""
    column, kind = builtin_value(config, "data.split_by"), builtin_value(config, "data.split_as")
    target = str(train.get("_target_")) if isinstance(train, dict) else ""
    is_older = "keep_groups" not in config["data"] or is_own(config, "data.keep_groups")
    if (column is None and kind is None) or target == _TABLE or is_older:
        return
    if column is None:
        raise ConfigError("data.split_as needs data.split_by, the column to split by.")
    if not target.startswith("runner.") and isinstance(train, dict) and column in flatten(train, lists=True).values():
        return  # The user's config passes it on to their own dataset.
    if target not in (_TEXT_TABLE, _INSTRUCTIONS, _IMAGES):
        raise ConfigError(
            f'data.split_by: this training set has no table in which to find "{column}". The key is for data=csv, '
            "text_table, instructions, and image_folder with data.labels. Give a dataset of your own the attribute "
            "`groups`, with a value for each sample, and use data.folds; or give a validation set of other groups."
        )
    if target == _IMAGES and not train.get("labels"):
        raise ConfigError(
            f'data.split_by: folders of classes have no column "{column}". List each image with its class and its '
            "group in a CSV file, and name that in data.labels."
        )
    if kind == "time" and target != _TEXT_TABLE:
        raise ConfigError("data.split_as=time is for tables (data=csv or text_table). Other data is split by groups.")
    if kind == "time" and builtin_value(config, "data.folds"):
        raise ConfigError("data.folds would train on the future of a data.split_as=time column. Leave one out.")
    if not builtin_value(config, "data.keep_groups"):
        raise ConfigError("data.split_by would be ignored: data.keep_groups is false. Leave one out.")

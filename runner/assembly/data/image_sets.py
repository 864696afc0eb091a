"""What assembly adds to `ImageFolder`: the `data.*` keys of its layout, its test set, and checks of its classes."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.assembly.blueprint import Config, Part
from runner.assembly.data.facts import Facts
from runner.assembly.data.reader_keys import RANGED
from runner.assembly.data.table_keys import group_column
from runner.config.names import NAMES, builtin_value
from runner.data.digests import spread
from runner.errors import ConfigError

log = logging.getLogger(__name__)
FOLDER = "runner.data.images.folder.ImageFolder"
LAYOUT = ("labels", "file_column", "label_column", "split_folders")  # keys of `data`, and the reader's arguments
_SAMPLED = 16  # images


def with_layout(config: Config, part: Part) -> Part:
    """Pass data.cache to any `ImageFolder`, and the layout keys to those that read the training set's folder."""
    if part.target != FOLDER:
        return part
    train = config["data"].get("train")
    is_same = isinstance(train, dict) and train.get("_target_") == FOLDER and part.node.get("root") == train.get("root")
    part = part.with_arguments(**_given(config, ("cache", *LAYOUT) if is_same else ("cache",)))
    return part.with_arguments(**group_column(config)) if part.node.get("labels") else part


def layout_of(node: Config) -> dict[str, Any]:
    return {name: node[name] for name in (*LAYOUT, "split_by", "multilabel") if name in node}


def check_layout(config: Config, train: Part, facts: Facts) -> None:
    """Refuse a stored run that misread its folders. Call this first, or its data would be reported as changed."""
    if train.target not in RANGED and isinstance(builtin_value(config, "data.pixel_range"), list):
        log.warning("data.pixel_range has no effect on training: it is for data=image_folder and data=masks.")
    if train.target != FOLDER:
        for name in _given(config, (*LAYOUT, "cache")):
            log.warning(f"data.{name} has no effect: it is for data=image_folder.")
        return
    root, classes = Path(train.node["root"]).expanduser(), facts.known.get("classes")
    if not (classes and root.is_dir()) or layout_of(train.node):
        return
    from runner.data.images.split_folders import class_splits, subfolders

    if len(classes) == 1 and facts.get("target_kind") == "class":
        from runner.data.images.folder import one_class_advice

        advice = one_class_advice(root, classes[0], None) if (root / classes[0]).is_dir() else ""
        raise ConfigError(f"This run has one class only, so its scores mean nothing. Start a new run. {advice}".strip())
    if folder := class_splits(root).get("train"):
        path = folder.relative_to(root).parts
        if path[0] in classes and path[0] not in [child.name for child in subfolders(folder)]:
            raise ConfigError(
                f"This run mistook the split folders in {root} for its classes ({', '.join(classes[:5])}), so its "
                f"scores mean nothing. Start a new run: it reads the classes in {folder}. If those were the classes, "
                "add data.split_folders=false."
            )


def check_classes(train: Part, facts: Facts) -> None:
    """A task that makes no use of classes, as a generator's, may have just one."""
    if train.target != FOLDER or len(facts["classes"]) > 1 or facts.get("task") == "multilabel":
        return
    from runner.data.images.folder import one_class_advice

    root = Path(train.node["root"]).expanduser()
    advice = one_class_advice(root, facts["classes"][0], train.node.get("labels"))
    if facts.get("target_kind") == "class":
        raise ConfigError(advice)
    log.warning(f"{advice} For a task without classes, this is fine.")


def say_how_images_are_read(train: Part, dataset: Any) -> None:
    if train.target != FOLDER:
        return
    from runner.data.folds import View
    from runner.data.images.reading import opened_image

    folder = dataset.reader if isinstance(dataset, View) else dataset
    if not (side := folder.pipeline.kept_side()):
        return
    for index in spread(len(folder.files), _SAMPLED):
        with suppress(ConfigError), opened_image(folder.files[index]) as image:
            if image.format in ("JPEG", "MPO") and min(image.size) >= 2 * side:
                cache = folder.pipeline.cache
                kept = f" They are kept in {cache.root} if they fit; data.cache=false keeps none." if cache else ""
                log.info(
                    f"Large JPEGs are decoded at reduced size, with sides of {side} pixels or more. "
                    f"data.reduce_jpegs=false decodes them whole.{kept}"
                )
                return


def folder_test_set(train: Part) -> dict[str, Part]:
    """The test set that lies beside the training images, if there is one."""
    if train.target != FOLDER or not (root := Path(train.node["root"]).expanduser()).is_dir():
        return {}
    from runner.data.images.folder import has_test_split

    plain: Config = {"split": "test", "classes": "auto", "transforms": [], "min_crop_area": None}
    return {"test": Part("data.test", train.node | plain, {})} if has_test_split(root, **layout_of(train.node)) else {}


def _given(config: Config, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: builtin_value(config, f"data.{name}") for name in names}
    return {name: value for name, value in values.items() if value != NAMES[f"data.{name}"].default}

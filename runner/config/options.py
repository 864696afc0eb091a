"""The options of the first release, and what has been added since. That gives way to what users had first."""

from collections.abc import Mapping
from dataclasses import dataclass

_RELEASED = {
    "data": "cifar10 coco csv digits fashion_mnist image_folder mnist text voc",
    "experiment": "bccd fashion_mnist fashion_mnist_best finetune table text",
    "freezer": "backbone dynamic none siamfcpp",
    "launcher": "torchrun",
    "loader": "default in_memory multi_epoch",
    "logger": "mlflow none tensorboard wandb",
    "lr_multiplier": "backbone none rules siamfcpp",
    "lr_policy": "constant exponential linear multistep phases plateau siamfcpp step steps_with_lrs warmup_cosine",
    "model": "cnn faster_rcnn gpt mlp timm torchvision",
    "optimizer": "adam adamw rmsprop sgd",
    "task": "classification detection language_model regression",
}
_LINKED = object()  # The value repeats another key, or tells the training set from the validation set.


@dataclass(frozen=True)
class _Gains:
    """Arguments that a released option has gained, with the values that it gives them."""

    keys: tuple[str, ...]  # of the nodes
    targets: tuple[str, ...]
    arguments: Mapping[str, object]


_SETS, _TABLE = ("data.train", "data.val"), ("runner.data.tables.table.Table",)
_CURVES = tuple(f"runner.optim.lr_policy.{name}" for name in ("Cosine", "Linear", "Exponential", "Step", "MultiStep"))
_SPLIT = dict.fromkeys(("val_share", "seed"), _LINKED)
_GAINED = (
    _Gains(
        ("task",),
        ("runner.tasks.classification.Classification",),
        {"class_weights": None, "mixup": 0.0, "cutmix": 0.0, "ignore_label": None, "check_targets": True},
    ),
    _Gains(("task",), ("runner.tasks.detection.Detection",), {"plain_cocoeval": False}),
    _Gains(("lr_policy",), _CURVES, {"warmup_first": False}),
    _Gains(("model",), ("runner.models.zoo.timm_model",), {"crop_mode": "weights"}),
    _Gains(("model",), ("runner.models.faster_rcnn.faster_rcnn",), {"freeze_norm": False}),
    _Gains(_SETS, ("runner.data.detection.voc.VOC",), _SPLIT | dict.fromkeys(("side", "paired"), _LINKED)),
    _Gains(
        _SETS,
        ("runner.data.detection.coco.COCO",),
        _SPLIT | dict.fromkeys(("split", "paired_images", "paired_annotations"), _LINKED),
    ),
    _Gains(
        (*_SETS, "data.predict"),
        ("runner.data.images.folder.ImageFolder", "runner.data.images.files.ImageFiles"),
        {"reduce_jpegs": _LINKED},
    ),
    _Gains(("data.train",), _TABLE, {"header": None, "dates": "numbers", "ids": "drop", "exact_targets": True}),
    _Gains(("data.val",), _TABLE, {"exact_targets": _LINKED}),
)


def is_gained(key: str) -> bool:
    node, _, name = key.rpartition(".")
    return any(node in gains.keys and name in gains.arguments for gains in _GAINED)


def untouched_gains(key: str, node: Mapping[str, object]) -> set[str]:
    """The arguments of the node at `key` that an option has gained and that stand as it gives them."""
    whole = [gains.arguments for gains in _GAINED if key in gains.keys and gains.arguments.keys() <= node.keys()]
    return {name for given in whole for name, value in given.items() if value is _LINKED or value == node[name]}


def comparable(flat: Mapping[str, object]) -> dict[str, object]:
    """A config by dotted keys, such that a run from before its options gained arguments differs from no later one."""
    filled = dict(flat)
    for gains in _GAINED:
        for key in (key for key in gains.keys if flat.get(f"{key}._target_") in gains.targets):
            for name, value in gains.arguments.items():
                if value is _LINKED:
                    filled.pop(f"{key}.{name}", None)
                else:
                    filled.setdefault(f"{key}.{name}", value)
    return filled


def is_newer(path: str) -> bool:
    """`path` is group/option."""
    group, _, option = path.removesuffix(".yaml").partition("/")
    return bool(option) and group != "hydra" and option not in _RELEASED.get(group, "").split()

"""What the built-in options have gained since the first release, so that nothing new hides what a user had first."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
# The built-in config. A wheel carries conf/ inside the package; a checkout has it beside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_LINKED = object()  # The value repeats another key, or tells the training set from the validation set.


@dataclass(frozen=True)
class _Gains:
    """Arguments that a released option has gained, with the values that it gives them."""

    keys: tuple[str, ...]  # the config nodes that have the arguments
    targets: tuple[str, ...]
    arguments: Mapping[str, object]


_SETS, _TABLE = ("data.train", "data.val"), ("runner.data.tables.table.Table",)
_CURVES = tuple(f"runner.optim.lr_policy.{name}" for name in ("Cosine", "Linear", "Exponential", "Step", "MultiStep"))
_SPLIT = ("val_share", "seed")
_COCO = ("runner.data.detection.coco.COCO",)
_IMAGES = ("runner.data.images.folder.ImageFolder", "runner.data.images.files.ImageFiles")
_CORPUS = ("runner.data.text.corpus.Corpus", "runner.data.text.corpus.HeldOut")
_INSTRUCTIONS = ("runner.data.text.instructions.Instructions",)
_LABEL_ARGUMENTS = {"class_weights": None, "mixup": 0.0, "cutmix": 0.0, "ignore_label": None, "check_targets": True}
_GAINED = (
    _Gains(("task",), ("runner.tasks.classification.Classification",), _LABEL_ARGUMENTS),
    _Gains(("task",), ("runner.tasks.detection.Detection",), {"plain_cocoeval": False}),
    _Gains(("task",), ("runner.tasks.language_model.LanguageModel",), {"chunked": "auto"}),
    _Gains(("lr_policy",), _CURVES, {"warmup_first": False}),
    _Gains(("model",), ("runner.models.zoo.timm_model",), {"crop_mode": "weights"}),
    _Gains(("model",), ("runner.models.faster_rcnn.faster_rcnn",), {"freeze_norm": False}),
    _Gains(_SETS, ("runner.data.detection.voc.VOC",), dict.fromkeys((*_SPLIT, "side", "paired"), _LINKED)),
    _Gains(_SETS, _COCO, dict.fromkeys((*_SPLIT, "split", "paired_images", "paired_annotations"), _LINKED)),
    _Gains((*_SETS, "data.predict"), _IMAGES, {"reduce_jpegs": _LINKED}),
    _Gains(("data.train",), _TABLE, {"header": None, "dates": "numbers", "ids": "drop", "exact_targets": True}),
    _Gains(("data.val",), _TABLE, {"exact_targets": _LINKED}),
    _Gains(_SETS, _INSTRUCTIONS, dict.fromkeys(("table_encoding", "pack"), _LINKED)),
    _Gains(("data",), _INSTRUCTIONS, {"encoding": None, "pack": False}),
    _Gains(_SETS, _CORPUS, dict.fromkeys(("bos", "mask_documents"), _LINKED)),
    _Gains(("data",), _CORPUS, {"bos": "auto", "mask_documents": False}),
)


def is_gained(key: str) -> bool:
    node, _, name = key.rpartition(".")
    return any(node in gains.keys and name in gains.arguments for gains in _GAINED)


def untouched_gains(key: str, node: Mapping[str, object]) -> set[str]:
    """The gained arguments of the node at `key` that still have the values which the option gives them."""
    whole = [gains.arguments for gains in _GAINED if key in gains.keys and gains.arguments.keys() <= node.keys()]
    return {name for given in whole for name, value in given.items() if value is _LINKED or value == node[name]}


def comparable(flat: Mapping[str, object]) -> dict[str, object]:
    """A flat config with gained arguments filled in, so that an old run equals a new one of the same command."""
    filled = dict(flat)
    for gains in _GAINED:
        for key in gains.keys:
            if flat.get("data.train._target_" if key == "data" else f"{key}._target_") not in gains.targets:
                continue
            for name, value in gains.arguments.items():
                if value is _LINKED:
                    filled.pop(f"{key}.{name}", None)
                else:
                    filled.setdefault(f"{key}.{name}", value)
    return filled


@cache
def is_newer(path: str) -> bool:
    """Whether the first release lacked this "group/option". Then a user's option of that name wins over ours."""
    group, _, option = path.removesuffix(".yaml").partition("/")
    file = CONF / group / f"{option}.yaml"
    return bool(option) and group != "hydra" and not (file.is_file() and b"[format 1]" in file.read_bytes())

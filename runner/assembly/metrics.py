"""From the config's `metrics` to their objects. torchmetrics is imported only if there are any."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from runner.assembly.instantiate import build
from runner.config.names import builtin_value
from runner.errors import ConfigError, require

if TYPE_CHECKING:
    from runner.tasks.metrics import Metrics

# Enough to make a metric, and so to learn its direction, before any data is read.
ANY_FACTS = {"num_classes": 100, "num_outputs": 1}


def make_metrics(config: Mapping[str, Any], facts: Mapping[str, Any], dataset: object = None) -> "Metrics | None":
    """`dataset` gives the class names if `facts` has none."""
    nodes = {str(name): node for name, node in builtin_value(config, "metrics").items() if node is not None}
    if not nodes:
        return None
    require("torchmetrics", "metrics")
    from runner.tasks.metrics import Metrics

    for name in nodes:
        if "/" in name:
            raise ConfigError(
                f'metrics.{name}: "/" is reserved as the separator in names such as val/loss. Choose a name without '
                "one."
            )
    built = {k: build(f"metrics.{k}", _filled(f"metrics.{k}", node, facts)) for k, node in nodes.items()}
    classes = facts.get("classes") or getattr(dataset, "classes", None)
    return Metrics(built, classes if isinstance(classes, list | tuple) else ())


def _filled(key: str, node: Any, facts: Mapping[str, Any]) -> Any:
    """`node` with its sizes, also those of the metrics that it wraps."""
    if isinstance(node, dict):
        return {name: _filled(f"{key}.{name}", value, facts) for name, value in node.items()}
    if isinstance(node, list):
        return [_filled(f"{key}.{index}", value, facts) for index, value in enumerate(node)]
    name = key.rpartition(".")[2]
    if node != "auto" or name not in ("num_classes", "num_labels", "num_outputs"):
        return node
    # Labelled texts have a vocabulary too, but only a language model predicts it.
    counts = ("num_classes", "classes") if "classes" in facts else ("vocab_size", "num_classes")
    for fact in ("num_outputs",) if name == "num_outputs" else counts:
        if fact in facts:
            return facts[fact] if isinstance(facts[fact], int) else len(facts[fact])
    raise ConfigError(f"{key}: runner cannot work this out from the data. Give the number in place of auto.")

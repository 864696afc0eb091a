"""Advice for a config node that lacks its `_target_`, or still has the arguments of another."""

import math
import shlex
from collections.abc import Callable, Mapping

import yaml
from hydra.core.hydra_config import HydraConfig

from runner.config.checks import unknown_arguments
from runner.config.tree import override_key, under
from runner.errors import ConfigError, listed

_EXAMPLES = {  # by the start of the key; the first that fits is taken
    "data.collate": ("a function that joins samples into a batch", "mine.collate"),
    "data": ("a data set", "mine.MyDataset"),
    "model": ("an nn.Module", "mine.Net"),
    "frozen": ("an nn.Module", "mine.Teacher"),
    "task": ("a function that computes the loss from a model and a batch", "mine.loss"),
    "optimizer": ("an optimizer", "torch.optim.AdamW"),
    "lr_policy": ("a function from the step to the learning rate", "mine.learning_rate"),
    "sampler": ("a sampler", "mine.MySampler"),
    "callbacks": ("a callback's class", "mine.MyCallback"),
    "metrics": ("a metric", "torchmetrics.Accuracy"),
    "logger": ("a logger's class", "mine.MyLogger"),
}


def no_target(key: str, node: object) -> ConfigError:
    role = key.split(".", 2)[-1] if under(key, "updates") else key
    suited = (example for start, example in _EXAMPLES.items() if under(role, start))
    kind, name = next(suited, ("a class or a function", "mine.MyClass"))
    if isinstance(node, dict) and node:
        holds = (
            f"its `_target_` is {node['_target_']!r}" if "_target_" in node else f"it has only {listed(map(str, node))}"
        )
    else:
        holds = "it is empty" if node in (None, {}) else f"it is {node!r:.60}"
    return ConfigError(
        f"{key} needs a `_target_` that names {kind}, but {holds}.\n"
        f"In a config file, write {key.rpartition('.')[2]}: {{_target_: {name}}}, with any arguments beside `_target_`."
    )


def refuse_leftovers(
    key: str, path: str, target: Callable[..., object], given: Mapping[str, object], skip: int
) -> None:
    """Overriding `_target_` alone keeps the option's arguments. Refuse those that the new target does not take."""
    if not (unknown := unknown_arguments(target, given, skip)) or not HydraConfig.initialized():
        return
    hydra, group = HydraConfig.get(), key.partition(".")[0]
    names = [f"{key}.{name}" for name in ("_target_", *given)]
    typed = {override_key(text): text for text in hydra.overrides.task if under(override_key(text), *names)}
    leftovers = [name for name in unknown if f"{key}.{name}" not in typed]
    if not (leftovers and names[0] in typed and (option := hydra.runtime.choices.get(group))):
        return
    kept = [f"+{key}.{name}={_as_override(value)}" for name, value in given.items() if name not in unknown]
    raise ConfigError(
        f'{key}.{leftovers[0]}: {path} takes no "{leftovers[0]}". That argument comes from the option {group}={option} '
        f"({group}/{option}.yaml), whose arguments stay when only `_target_` is overridden.\n"
        f"To drop them, replace {shlex.join(typed.values())} with: "
        + shlex.join([f"~{key}", f"+{key}._target_={path}", *kept])
    )


def _as_override(value: object) -> str:
    return yaml.safe_dump([value], default_flow_style=True, width=math.inf, allow_unicode=True).strip()[1:-1]

"""Matching rules' regexes against a model's parameter names."""

import re
from collections.abc import Callable, Mapping
from difflib import SequenceMatcher
from typing import Any, TypeVar

from torch import nn

from runner.config.checks import read_as
from runner.errors import ConfigError

T = TypeVar("T")
_HEADS = ("head", "heads", "fc", "classifier", "lm_head")


def read_rules(group: str, kind: Callable[..., T], rules: Mapping[str, Any]) -> dict[str, T]:
    """The rules of a config map by their full keys, without those removed with null."""
    keyed = {f"{group}.rules.{name}": rule for name, rule in rules.items() if rule is not None}
    return {key: read_as(key, kind, rule) for key, rule in keyed.items()}


def check_regex(key: str, regex: str) -> None:
    try:
        re.compile(regex)
    except re.error as error:
        raise ConfigError(
            f'{key}.regex: "{regex}" is not a valid regex: {error}.\n'
            f"On the command line it needs two pairs of quotes: '{key}.regex=\"...\"'"
        ) from error


def matching(key: str, regex: str, model: nn.Module) -> list[str]:
    names = [name for name, _ in model.named_parameters()]
    pattern = re.compile(backbone_regex(model) if regex == "auto" else regex)
    if found := [name for name in names if pattern.search(name)]:
        return found
    letters = re.sub(r"[^\w.]", "", regex)

    def likeness(name: str) -> int:
        return sum(block.size**2 for block in SequenceMatcher(None, letters, name).get_matching_blocks())

    raise ConfigError(
        f'{key}.regex: "{regex}" matches no parameter of {type(model).__name__}.\n'
        f"Closest names: {', '.join(sorted(names, key=likeness, reverse=True)[:3])}. "
        "`runner plan --names`, without this rule, lists them all."
    )


def matching_modules(key: str, regex: str, model: nn.Module) -> list[str]:
    """The submodules that have only matching parameters, and that have some of their own or a name that matches."""
    pattern = re.compile(backbone_regex(model) if regex == "auto" else regex)
    matched = {id(model.get_parameter(name)) for name in matching(key, regex, model)}
    found: dict[str, None] = {}
    for name, module in model.named_modules():
        named = pattern.search(f"{name}.") or name.rpartition(".")[0] in found
        if name and (named or list(module.parameters(recurse=False))) and set(map(id, module.parameters())) <= matched:
            found[name] = None
    return list(found)


def backbone_regex(model: nn.Module) -> str:
    """A model's `backbone` child; without one, all but its head, or all but its last layer."""
    names = [name for name, _ in model.named_parameters()]
    children = {name.partition(".")[0] for name in names}
    if "backbone" in children:
        return r"^backbone\."
    heads = [head for head in _HEADS if head in children] or [names[-1].rpartition(".")[0] or names[-1]]
    return rf"^(?!({'|'.join(map(re.escape, heads))})(\.|$))"

"""Which modules `trainer.activation_checkpointing` means."""

import re
from collections.abc import Iterator

from torch import nn

from runner.errors import ConfigError

KEY = "trainer.activation_checkpointing"
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def chosen_blocks(model: nn.Module, regex: str) -> dict[str, nn.Module]:
    """By name. None of them lies inside another."""
    try:
        found = set(_repeated(model) if regex == "auto" else _matching(model, re.compile(regex)))
    except re.error as error:
        raise ConfigError(
            f'{KEY}: "{regex}" is not a valid regex: {error}.\n'
            f"On the command line it needs two pairs of quotes: '{KEY}=\"...\"'"
        ) from error
    if not found:
        problem = (
            "auto finds no list or sequence of blocks in" if regex == "auto" else f'"{regex}" matches no module of'
        )
        names = [name for name, _ in model.named_modules() if name]
        raise ConfigError(
            f"{KEY}: {problem} {type(model).__name__}.\nGive a regex that matches some of these: {briefly(names)}"
        )
    return {name: module for name, module in model.named_modules() if module in found}


def briefly(names: list[str]) -> str:
    kinds = sorted(dict.fromkeys(re.sub(r"\.\d+\b", ".N", name) for name in names), key=lambda name: name.count("."))
    return ", ".join(kinds[:12]) + (", ..." if kinds[12:] else "")


def _matching(module: nn.Module, pattern: re.Pattern[str], prefix: str = "", all_: bool = False) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        matches = all_ or bool(pattern.search(prefix + name))
        if matches and _is_callable(child):
            yield child
        else:  # A list is never called, so it stands for its entries.
            yield from _matching(child, pattern, f"{prefix}{name}.", matches)


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The entries of lists and sequences that are made of layers, and are not just lists of further such entries."""
    for child in module.children():
        is_stage = isinstance(child, _CONTAINERS) and any(map(_has_layers, child.children()))
        if isinstance(module, _CONTAINERS) and _is_callable(child) and _has_layers(child) and not is_stage:
            yield child
        else:
            yield from _repeated(child)


def _has_layers(module: nn.Module) -> bool:
    """A layer with an adapter counts as the one layer that it was."""
    weighted = any(next(child.parameters(), None) is not None for child in module.children())
    return weighted and not hasattr(module, "base_layer")


def _is_callable(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward

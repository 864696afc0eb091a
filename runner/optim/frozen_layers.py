"""A short summary of which layers are frozen at which steps, for `run.json`."""

import re
from collections import defaultdict
from itertools import accumulate, groupby

from torch import nn

from runner.optim.freezer import Stage
from runner.store.record import FrozenLayers

_MOST_NAMES = 12
History = tuple[bool, ...]  # whether it is frozen in each stage


def frozen_layers(model: nn.Module, stages: list[Stage], total_steps: int) -> list[FrozenLayers]:
    """The model in parts that freeze and thaw together, in its own order. Empty if nothing is ever frozen."""
    if not any(stage.frozen for stage in stages):
        return []
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    histories = {name: tuple(name in stage.frozen for stage in stages) for name in sizes}
    within: dict[str, set[History]] = defaultdict(set)
    for name, history in histories.items():
        for module in _path(name):
            within[module].add(history)
    names: dict[History, dict[str, None]] = defaultdict(dict)
    elements: dict[History, int] = defaultdict(int)
    for name, history in histories.items():
        names[history][next(module for module in _path(name) if len(within[module]) == 1)] = None
        elements[history] += sizes[name]
    steps = [*(stage.step for stage in stages), total_steps]
    parts: list[FrozenLayers] = []
    for history, modules in names.items():
        short = _joined(list(modules))
        edges = [step for step, a, b in zip(steps, (False, *history), (*history, False), strict=True) if a != b]
        spans = list(zip(edges[::2], edges[1::2], strict=True))
        more = len(short[_MOST_NAMES:])
        parts.append({"names": short[:_MOST_NAMES], "more": more, "elements": elements[history], "steps": spans})
    return parts


def _path(name: str) -> list[str]:
    """From the outermost module to the parameter."""
    return list(accumulate(name.split("."), "{}.{}".format))


def _joined(names: list[str]) -> list[str]:
    """`blocks.0.mlp` and `blocks.1.mlp` become `blocks.[0-1].mlp`."""
    numbers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"((?:[^.]+\.)*?)(0|[1-9][0-9]*)(\..+|)", name):
            numbers[match[1], match[3]].append(int(match[2]))
        else:
            numbers[name, ""] = []
    return [f"{before}{_ranges(found)}{after}" for (before, after), found in numbers.items()]


def _ranges(numbers: list[int]) -> str:
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    rows = ([n for _, n in row] for _, row in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return "[" + ",".join(f"{row[0]}-{row[-1]}" if row[1:] else str(row[0]) for row in rows) + "]"

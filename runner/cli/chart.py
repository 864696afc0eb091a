"""A curve, drawn in the terminal."""

from collections.abc import Sequence

from runner.system.terminal import console, printable

_WIDTH, _HEIGHT = 60, 8
_BLOCKS = " ▁▂▃▄▅▆▇█"
_IN_ASCII = str.maketrans(_BLOCKS + "│▒·", " __..oo##|+.")


def chart(values: Sequence[float], low: float, high: float, axis: str, first: str, last: str) -> str:
    """Bars from `low` to `high`. `axis` names the x axis, and `first` and `last` label its ends."""
    columns = [(values[index] - low) / (high - low or 1) * _HEIGHT * 8 for index in sampled(len(values))]
    lines = []
    for level in reversed(range(_HEIGHT)):
        label = f"{high:.4g}" if level == _HEIGHT - 1 else f"{low:.4g}" if level == 0 else ""
        bars = "".join(_BLOCKS[min(max(round(height - level * 8), 0), 8)] for height in columns)
        lines.append(f"{label:>9} │{bars}".rstrip())
    return "\n".join([*lines, f"{axis:>9}  {first}{last:>{_WIDTH - len(first)}}"])


def sampled(total: int) -> list[int]:
    """The index that each column shows."""
    return [column * total // _WIDTH for column in range(_WIDTH)]


def for_screen(text: str) -> str:
    return printable(text.translate(_IN_ASCII) if console().options.ascii_only else text)

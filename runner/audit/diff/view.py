"""A diff's findings as text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from runner.errors import listed
from runner.system.terminal import plain_table, printable

if TYPE_CHECKING:
    from runner.audit.diff.search import Diff

_ROWS, _WIDEST, _SAMPLES = 20, 60, 8
_STAGES = {
    "start": "in the weights that they start from",
    "data": "in the data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the update",
}


def describe(diff: "Diff") -> str:
    runs = printable(f"A is {diff.runs[0]}") + "\n" + printable(f"B is {diff.runs[1]}")
    verdict = "\n".join(map(printable, filter(None, _verdict(diff))))
    return "\n\n".join([runs, *_records(diff), verdict, *map(printable, diff.notes)])


def _records(diff: "Diff") -> Iterator[str]:
    for subject, found in diff.differences.items():
        rows = [[name, *map(_cut, values)] for name, values in list(found.items())[:_ROWS]]
        if rows:
            more = f"\nand {len(found) - _ROWS} more, which --json lists" * (len(found) > _ROWS)
            yield plain_table([subject, "A", "B"], rows) + more
    if same := [subject for subject, found in diff.differences.items() if not found]:
        yield f"The records show no difference in: {', '.join(same)}."


def _cut(value: object) -> str:
    text = "-" if value is None else str(value)
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST // 2]}...{text[-_WIDEST // 2 :]}"


def _verdict(diff: "Diff") -> Iterator[str]:
    shared, longer = min(diff.steps), "AB"[diff.steps[1] > diff.steps[0]]
    if not diff.repeats:
        if diff.step is None:
            yield f"The recorded losses and weights show no difference in {shared:,} steps."
        else:
            yield f"The runs part at step {diff.step} or before."
        yield f"Their checkpoints after {diff.start} steps are still equal." * bool(diff.start)
        yield diff.detail
    elif diff.stage is None:
        if shared == max(diff.steps):
            yield f"The runs are equal in all {shared:,} steps."
        else:
            yield f"The runs are equal in the {shared:,} steps that both have taken. {longer} has {max(diff.steps):,}."
    else:
        outside = ", outside any layer" * (diff.stage in ("forward", "backward") and not diff.notes)
        where = f', in the layer "{diff.layer}"' if diff.layer else outside
        yield f"The runs part at step {diff.step}, {_STAGES[diff.stage]}{where}."
        yield f"The first difference is in {diff.tensor}."
        yield str(diff.size or "")
        yield diff.detail
        yield f"The samples that differ: {listed(map(_sample, diff.samples), _SAMPLES)}." * bool(diff.samples)
        if diff.gradient_distance:
            yield f"The step's whole gradient differs by {diff.gradient_distance:.2g} of its norm."
    if diff.losses:
        yield f"Their losses first differ at step {diff.loss_step}: {diff.losses[0]!r} and {diff.losses[1]!r}."


def _sample(row: dict[str, object]) -> str:
    origin = ", ".join(f"{name} {_cut(value)}" for name, value in row.items() if name != "index")
    return f"{row['index']} ({origin})" if origin else str(row["index"])

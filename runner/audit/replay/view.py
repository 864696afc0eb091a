"""A replay's findings as text that fits a screen or two."""

import math
import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING

from runner.audit.replay.inspection import OTHER_BATCHES
from runner.system.terminal import plain_table, printable, shown

if TYPE_CHECKING:
    from runner.audit.replay.replay import Replay

_SAMPLES, _LAYERS, _ROWS, _WIDEST = 8, 4, 20, 70
_NUMBERS = {"loss", "max_value"}
_EXTREME = 20  # times the median of the samples' largest values
_MEASURES = {"grad_norm": "gradient norm", "update_ratio": "update / weights", "max_output": "largest output"}


def describe(replay: "Replay") -> str:
    parts = [_loss(replay), _samples(replay), _extreme(replay), *_layers(replay), _cause(replay), _logged(replay)]
    return "\n\n".join(filter(None, parts))


def _loss(replay: "Replay") -> str:
    text = f"Step {replay.step}, replayed from step {replay.start}, has the loss {replay.loss!r}"
    if not replay.repeats:
        text += (
            f", and the run recorded {replay.recorded_loss!r}. The replay does not repeat the run: their losses first "
            f"differ at step {replay.first_difference}. What follows is of the replay."
        )
    else:
        text += ". The run has no record of that loss." if replay.recorded_loss is None else ", as the run recorded."
    if replay.usual:
        text += f"\nThe steps before had {replay.usual.level:.4g}, give or take {replay.usual.deviation:.2g}."
    return text


def _samples(replay: "Replay") -> str:
    samples, rows = replay.samples, replay.samples[:_SAMPLES]
    if not samples:
        return ""
    columns = list(dict.fromkeys(["index", *([] if replay.why_no_losses else ["loss"]), *rows[0].keys() - _NUMBERS]))
    columns.sort(key=lambda name: (name not in ("index", "loss"), list(rows[0]).index(name)))
    title = f"The {len(rows)} of its {len(samples)} samples with the highest loss of their own:"
    if replay.why_no_losses:
        title = f"Its {len(samples)} samples have no loss of their own, because {replay.why_no_losses}. The first are:"
    return printable(title) + "\n" + plain_table(columns, ([_cut(row.get(name)) for name in columns] for row in rows))


def _extreme(replay: "Replay") -> str:
    """Through batch norm such a sample raises the loss of the others, and its own may be low."""
    known = [row for row in replay.samples if row["max_value"] is not None]
    if len(finite := [row["max_value"] for row in known if math.isfinite(row["max_value"])]) < 3:
        return ""
    usual = statistics.median(finite)
    row = max(known, key=lambda row: math.inf if math.isnan(row["max_value"]) else row["max_value"])
    if row["max_value"] <= _EXTREME * usual or (not usual and math.isfinite(row["max_value"])):
        return ""
    origin = "".join(f", {name} {_cut(value)}," for name, value in row.items() if name not in {"index", *_NUMBERS})
    return printable(
        f"Sample {row['index']}{origin.replace(',,', ',')} holds a value of size {row['max_value']:.4g}. "
        f"A usual sample's largest is {usual:.4g}."
    )


def _cut(value: object) -> str:
    """A path is known by its end, and a text by its start."""
    text = shown(value)
    if len(text) <= _WIDEST:
        return text
    return f"...{text[-_WIDEST:]}" if "/" in text and " " not in text else f"{text[:_WIDEST]}..."


def _layers(replay: "Replay") -> Iterator[str]:
    ordinary = {layer.name: layer for layer in replay.ordinary_layers}
    beside = [f"at step {replay.ordinary_step}"] if ordinary else []
    for kind, title in _MEASURES.items():
        values = {layer.name: value for layer in replay.layers if (value := getattr(layer, kind)) is not None}
        names = sorted(values, key=lambda name: -math.inf if math.isnan(values[name]) else -values[name])[:_LAYERS]
        rows = [[name, values[name], *[getattr(ordinary.get(name), kind, None)] * len(beside)] for name in names]
        if rows:
            yield plain_table(["layer", title, *beside], rows)
    if broken := replay.first_not_finite:
        yield printable(f'The first value that is not finite is the {_MEASURES[broken[1]]} of the layer "{broken[0]}".')


def _cause(replay: "Replay") -> str:
    if not (swaps := replay.swaps):
        return ""
    rows = [[f"weights of step {replay.step}", swaps.this_now, swaps.others_now]]
    if swaps.earlier_step is not None:
        rows.append([f"weights of step {swaps.earlier_step}", swaps.this_earlier, swaps.others_earlier])
    if replay.cause == "data":
        verdict = "The data is to blame: this batch has a high loss, and other batches do not. Look at its samples."
    elif replay.cause == "weights":
        verdict = (
            "The weights are to blame: they give other batches a high loss too. Look at the learning rate and the "
            "updates of the steps before."
        )
        if len(rates := replay.rates) > 1:
            first, highest = min(rates), max(list(rates.values())[1:])
            verdict += f" The rate was {rates[first]:.4g} at step {first}, and up to {highest:.4g} since."
    elif replay.usual and not replay.usual.allows(swaps.this_now):
        verdict = "Neither the data nor the weights are to blame alone: only this batch under these weights stands out."
    else:
        verdict = "The batch's loss is within the usual scatter, so no cause is named. A single sample may stand out."
    return plain_table(["loss", "this batch", f"the next {OTHER_BATCHES} (median)"], rows) + "\n" + verdict


def _logged(replay: "Replay") -> str:
    if replay.directory is None:
        return ""
    columns = list(dict.fromkeys(["iter", *(name for row in replay.logged for name in row)]))
    rows = [[row.get(name) for name in columns] for row in replay.logged[:_ROWS]]
    where = printable(f"All that the new callbacks have logged and written is in {replay.directory}")
    return f"{plain_table(columns, rows)}\n{where}" if rows else where

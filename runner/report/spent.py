"""What a stored run had spent after some steps: samples, tokens, FLOPs or seconds."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from runner.config.batches import BATCH_SIZES, DATA_SIZES, SAMPLE_FLOPS, SAMPLER_BATCH_SIZE, SampleFlops, Tally
from runner.config.names import builtin_value
from runner.report.runs import StoredRun

QUANTITIES = ("samples", "tokens", "flops", "seconds")
Meter = Callable[[int], float]  # from the steps done to what they have cost


class NotKnown(Exception):
    """A run's records do not give the quantity. The message says why."""


def spent(run: StoredRun, quantity: str, step: int) -> float | None:
    """What the first `step` steps cost, which for a row of metrics.jsonl is `iter` + 1. None if the run cannot say."""
    with suppress(NotKnown):
        return meter(run, quantity)(step)
    return None


def meter(run: StoredRun, quantity: str) -> Meter:
    """`spent` for many steps, with the records read once. It raises `NotKnown`, and so may the result."""
    if "total_steps" not in run.record or "average" in run.record:
        raise NotKnown("it has taken no steps")
    if quantity == "seconds":
        return _seconds(run)
    tally = _tally(run)
    if quantity == "flops":
        return partial(_flops, tally, run.record.get("facts", {}).get(SAMPLE_FLOPS, []))
    if quantity == "tokens" and not all(each["tokens"] for each in tally.data):
        raise NotKnown("its samples have no fixed number of tokens")
    return lambda step: tally.before(step)[("samples", "tokens").index(quantity)]


def _tally(run: StoredRun) -> Tally:
    config, facts = run.record["config"], run.record.get("facts", {})
    sizes, data = dict(facts.get(BATCH_SIZES) or {0: config["loader"]["batch_size"]}), facts.get(DATA_SIZES)
    if SAMPLER_BATCH_SIZE in facts:
        sizes[0] = facts[SAMPLER_BATCH_SIZE]
    elif run.record["format"] > 1 and builtin_value(config, "sampler").get("_target_"):
        raise NotKnown("an earlier version did not record the batches of its sampler")
    drops = config["loader"]["drop_last"]
    if not data and BATCH_SIZES not in facts and "train_samples" in facts:
        if run.record.get("data", {}).get("changes"):
            raise NotKnown("an earlier version did not record the size of its data before that changed")
        is_windows = "alphabet" in facts or any("tokens_per_s" in row for row in run.series())
        data = [{"step": 0, "samples": facts["train_samples"], "tokens": facts.get("context") if is_windows else None}]
        return Tally(sizes, data, drops)
    if not (data and sizes[0]):
        raise NotKnown("its batches have no fixed size")
    return Tally(sizes, data, drops and len(sizes) > 1)  # With one size, an epoch's count leaves out what is dropped.


def _flops(tally: Tally, counts: list[SampleFlops], step: int) -> float:
    if not counts or counts[0]["step"]:
        raise NotKnown("it began with an earlier version, which did not record FLOPs")
    total = 0.0
    for each in reversed(counts):
        if each["step"] < step:
            if each["flops"] is None:
                raise NotKnown(each["why"])
            total += each["flops"] * (tally.before(step)[0] - tally.before(each["step"])[0])
            step = each["step"]
    return total


def _seconds(run: StoredRun) -> Meter:
    """Each log line has the seconds so far, and run.json has those of the latest validation or stop."""
    times = {row["iter"] + 1: row["run_seconds"] for row in run.series() if "eta" in row and "run_seconds" in row}
    if not times:
        raise NotKnown("it has logged no run_seconds, as runs from earlier versions have not")
    step, seconds = run.record.get("timed") or (0, 0.0)
    if step == run.record.get("step") and step > max(times):  # A new branch still has its parent's.
        times[step] = seconds
    steps, values = np.array([(0, 0.0), *sorted(times.items())]).T

    def at(step: int) -> float:
        if step > steps[-1]:
            raise NotKnown(f"it has recorded no time after step {steps[-1]:.0f}")
        return float(np.interp(step, steps, values))

    return at

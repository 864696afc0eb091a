"""How a run was set up at each step. A resume or a branch may change that, and a replay must follow."""

from runner.config.batches import Ramp
from runner.config.names import builtin_value
from runner.config.secrets import masked
from runner.config.settings import LoaderSettings
from runner.config.tree import flatten, mapped
from runner.store.provenance.copies import last_code
from runner.store.record import RunRecord, Setup, Stretch
from runner.store.redaction import MASK


def setup_of(record: RunRecord) -> Setup:
    """That of the run's latest process."""
    code = last_code(record)
    return {
        "config": record["config"],
        "links": record["links"],
        "secrets": record.get("secrets", {}),
        "world_size": record.get("world_size", 1),
        "threads": record.get("threads", 1),
        "code": code["copy"] if code else None,
    }


def history_until(record: RunRecord, step: int) -> list[Stretch]:
    """The stretches of the steps before `step`. Secrets that were typed in clear are those of the latest config."""

    def unmasked(key: str, value: object) -> object:
        return (
            flatten(record["config"], lists=True).get(key, value) if isinstance(value, str) and MASK in value else value
        )

    kept: list[Stretch] = []
    for stretch in [*record.get("history", ()), Stretch(until=step, setup=setup_of(record))]:
        if (until := min(stretch["until"], step)) > (kept[-1]["until"] if kept else 0):
            setup = stretch["setup"]
            kept.append({"until": until, "setup": {**setup, "config": mapped(setup["config"], unmasked)}})
    return kept


def history_to_store(record: RunRecord, step: int, then: Setup | None = None) -> list[Stretch]:
    """Without secrets, and without a last stretch that goes on as the setup `then`."""
    kept = [Stretch(until=each["until"], setup=_masked(each["setup"])) for each in history_until(record, step)]
    return kept[:-1] if kept and then and kept[-1]["setup"] == _masked(then) else kept


def batch_sizes_until(record: RunRecord, step: int) -> list[tuple[int, int]]:
    """Pairs of a step before `step` and the batch size from then on."""
    found, first = [], 0
    for stretch in history_until(record, step):
        config, until = stretch["setup"]["config"], stretch["until"]
        sizes = LoaderSettings(config["loader"]["batch_size"], ramp=builtin_value(config, "loader.ramp")).sizes
        found += [(first, Ramp(sizes).size(first)), *(pair for pair in sizes.items() if first < pair[0] < until)]
        first = until
    return found


def _masked(setup: Setup) -> Setup:
    return {**setup, "config": masked(setup["config"])}

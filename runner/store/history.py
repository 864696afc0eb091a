"""How a run was set up at each step. A resume or a branch may change that, and a replay must follow."""

from runner.store.provenance.copies import last_code
from runner.store.record import RunRecord, Setup, Stretch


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


def history_until(record: RunRecord, step: int, then: Setup | None = None) -> list[Stretch]:
    """The stretches of the steps before `step`, but for a last one that goes on as the setup `then`."""
    kept: list[Stretch] = []
    for stretch in [*record.get("history", ()), Stretch(until=step, setup=setup_of(record))]:
        if (until := min(stretch["until"], step)) > (kept[-1]["until"] if kept else 0):
            kept.append({"until": until, "setup": stretch["setup"]})
    return kept[:-1] if kept and kept[-1]["setup"] == then else kept

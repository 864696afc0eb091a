"""What tells runs apart beside their config: what changed on the way, their code and their data."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.config.tree import override_key, under
from runner.errors import ConfigError
from runner.store.run_dir import read_record

Record = Mapping[str, Any]
_HARMLESS = ("log", "logger", "checkpoint", "sweep", "launcher", "loader.num_workers", "loader.prefetch", "data.verify")
_OF_SPEED = ("data.cache", "trainer.max_minutes", "trainer.stop_at", "trainer.profile", "trainer.threads")
_RANKS = ("launcher.nproc", "launcher.nnodes")  # They decide the batches that norm layers see.
_PLACES = ("data.root", "data.path", "data.val_path", "data.test_path")
LEAKS = "leaking_sets"  # a fact: the held-out sets that have copies or groups of training samples
_HASH_DIGITS = 8
_MOST_PARENTS = 50


def is_harmless(key: str, record: Record) -> bool:
    """Whether a change of `key` leaves the result alone. With a fingerprint, moved data is known to be the same."""
    return (under(key, *_HARMLESS, *_OF_SPEED) and key not in _RANKS) or (key in _PLACES and "data" in record)


def harmless_changes(record: Record) -> set[str]:
    """The keys that a resume or a branch has set to no effect on the result."""
    keys = (override_key(override) for restart in _restarts(record) for override in restart.get("overrides") or ())
    return {key for key in keys if is_harmless(key, record)}


def history(record: Record) -> str | None:
    """The changes of config, code or data during the run that affect its result, as one line."""
    return "; ".join(f"step {step}: {what}" for step, what in _changes(record, _MOST_PARENTS)) or None


def code(record: Record) -> str | None:
    """A short hash of the user's code with which the run made its first step."""
    found = [_hash(record), *(_hash(restart) for restart in _restarts(record) if restart["step"] == 0)]
    return next(filter(None, reversed(found)), None)


def data(record: Record) -> str | None:
    """A short hash of the data, the same for every seed. None if a user's data set may depend on the seed."""
    splits = record.get("data", {}).get("splits", {})
    seeded = any(under(key, "data") and "seed" in link for key, link in record.get("links", {}).items())
    sources = [entry["source"] for entry in splits.values() if not (entry["sampled"] and seeded)]
    return hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:_HASH_DIGITS] if any(sources) else None


def caveats(record: Record, best: bool = False) -> list[str]:
    """Why the run's final value, or its `best`, may not mean what it seems to."""
    found, known = [], record.get("data", {})
    cut = [split for split, entry in known.get("splits", {}).items() if under(split, "val") and entry["is_cut"]]
    if recut := [change["step"] for change in known.get("changes", ()) if change["split"] in cut and change["step"]]:
        found.append(f"its validation split was made again at step {recut[0]}, and may hold samples that it trained on")
    if seen := record.get("average", {}).get("trained_on"):
        found.append(
            f"a run in this average may have trained on its {' and '.join(seen)} samples, so they score too well"
        )
    if leaking := record.get("facts", {}).get(LEAKS):
        found.append(f"its {leaking[0]} overlaps with its training set and scores too well, as its train.log explains")
    if skipped := record.get("skipped_steps"):
        found.append(f"the guard skipped {skipped} of its {record['step']} steps")
    if best and (kept := record.get("best")):
        later = [f"{what} at step {step}" for step, what in _changes(record, 0) if step >= kept["step"]]
        if later:
            found.append(
                f"its best checkpoint is from step {kept['step']}, from before it changed to {', '.join(later)}"
            )
    return found


def _hash(holder: Record) -> str | None:
    return ((holder.get("code") or {}).get("hash") or "")[:_HASH_DIGITS] or None


def _restarts(record: Record) -> list[Record]:
    """The run's branching and its resumes. If a later one went back to an earlier step, they count from that step."""
    restarts = [*filter(None, [record.get("parent")]), *record.get("resumes", ())]
    return [
        {**restart, "step": min(later["step"] for later in restarts[index:])} for index, restart in enumerate(restarts)
    ]


def _changes(record: Record, parents: int) -> list[tuple[int, str]]:
    """The step and a description of each change, in this run and in up to `parents` runs that it branched from."""
    found = _inherited(record, parents)
    own = (record.get("parent") or {}).get("overrides") or ()  # A branch's own may be listed among the first ones.
    typed = {override_key(text): text.partition("=")[2] for text in record.get("overrides", ()) if text not in own}
    running = _hash(record)
    for restart in _restarts(record):
        for text in restart.get("overrides") or ():
            key, value = override_key(text), text.partition("=")[2]
            if not is_harmless(key, record) and typed.get(key) != value:
                found.append((restart["step"], text.lstrip("+") + (f" (was {typed[key]})" if key in typed else "")))
            typed[key] = value
        if (now := _hash(restart)) and running and now != running:
            found.append((restart["step"], f"code {now}"))
        running = now or running
    found += [(change["step"], f"other {change['split']} data") for change in record.get("data", {}).get("changes", ())]
    return sorted({(step, what) for step, what in found if step})


def _inherited(record: Record, parents: int) -> list[tuple[int, str]]:
    """What had changed in the parent before the branching, where the parent is still there to say."""
    if not (parents and (parent := record.get("parent"))):
        return []
    try:
        theirs = read_record(Path(parent["directory"], "run.json"))
    except ConfigError:
        return []
    return [change for change in _changes(theirs, parents - 1) if change[0] <= parent["step"]]

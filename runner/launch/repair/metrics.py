"""Rebuilding metrics.jsonl from its whole lines and train.log."""

import heapq
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from runner.store.run_dir import RunDir, keep_damaged, parse_row, row_kind
from runner.system.files import finite, write_text

Row = dict[str, Any]
_KINDS = ("", "json_stats", "val", "test")  # in the order that a step writes them
_SCORES = re.compile(r"(val|test): iter (\d+): (.+)\n")


class Mended(NamedTuple):
    rows: list[Row]
    restored: list[Row]
    losses: list[str]


def mended_rows(run: RunDir) -> Mended | None:
    """The rows that metrics.jsonl should have, or None if it is undamaged."""
    record = run.read()
    saved = max((step for step, _ in run.checkpoint_files()), default=0)
    if record["status"] == "finished" or run.cleaned.exists():  # Otherwise later steps run again.
        saved = record["step"]
    rows: list[Row] = []
    torn_after = []
    for row, whole in run.lines():
        if not whole:
            torn_after.append(rows[-1]["iter"] if rows else None)
        if row:
            rows.append(row)
    known = set(map(_place, rows))
    restored = [r for r in _logged(run, record.get("metrics", {})) if r["iter"] < saved and _place(r) not in known]
    losses = ["at the start" if at is None else f"after iter {at}" for at in dict.fromkeys(torn_after)]
    if restored and not losses:
        losses.append(f"from iter {restored[0]['iter']} on")
    # Both files may end early, and at the end of a line.
    last = max((row["iter"] for row in (*rows, *restored) if "eta" in row), default=None)
    period = record.get("config", {}).get("log", {}).get("period", saved)
    if not losses and last is not None and record["status"] == "finished" and last + period < saved - 1:
        losses.append(f"after iter {last}")
    if not losses and saved and not rows and run.metrics.exists() and "parent" not in record:
        losses.append("at the start")
    return Mended(list(heapq.merge(rows, restored, key=_place)), restored, losses) if losses else None


def mend_metrics(run: RunDir) -> str | None:
    """Return what to tell the user, if the file was torn."""
    if (mended := mended_rows(run)) is None:
        return None
    kept = f" It is kept as {keep_damaged(run.metrics).name}." if run.metrics.exists() else ""
    write_text(run.metrics, "".join(json.dumps(row, sort_keys=True) + "\n" for row in mended.rows))
    return (
        f"{run.metrics} was damaged {', '.join(mended.losses[:5])}.{kept} {len(mended.restored)} rows are restored "
        "from train.log, those of earlier validations to 6 digits. Lost there: numbers from run.log, and any row that "
        "train.log lacks too. Steps after the newest checkpoint are logged again."
    )


def _place(row: Row) -> tuple[int, int]:
    return row["iter"], _KINDS.index(row_kind(row))


def _logged(run: RunDir, latest: Mapping[str, float | None]) -> Iterator[Row]:
    """The rows that train.log repeats. `latest` has all the digits of the last validation and the test."""
    rows, exact = [], {}
    with suppress(FileNotFoundError), run.log.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith("json_stats: ") and (row := parse_row(line.removeprefix("json_stats: ").encode())):
                rows.append(row)
            elif match := _SCORES.fullmatch(line):
                with suppress(ValueError):
                    pairs = (pair.rsplit(" ", 1) for pair in match[3].split(", "))
                    rows.append(finite({name: float(text) for name, text in pairs}) | {"iter": int(match[2])})
                    exact[match[1]] = rows[-1]
    for row in exact.values():
        row |= {k: v for k, v in latest.items() if v is not None and row.get(k) == float(f"{v:.6g}")}
    return (row for row in rows if row_kind(row))

"""Removing damaged values from losses.bin. Each log line's `loss_max` checks the steps since the line before."""

from itertools import pairwise

from runner.store.losses import without_damage
from runner.store.run_dir import RunDir, keep_damaged, row_kind
from runner.system.files import atomic


def mended_losses(run: RunDir) -> tuple[bytes, list[range]] | None:
    """What losses.bin should hold and the steps that are lost, or None if no damage shows."""
    if not run.losses.exists():
        return None
    rows = [row for row in run.rows() if row_kind(row) == "json_stats"]
    if not rows or (rows[0]["iter"] == 0 and rows[0].get("loss_max") != rows[0].get("loss")):
        return None  # The task has a value of its own by that name.
    period = run.read()["config"]["log"]["period"]
    lines = [(row["iter"] + 1, row.get("loss_max")) for row in rows]
    peaks = {
        range(start, stop): peak
        for (start, _), (stop, peak) in pairwise([(0, None), *lines])
        if peak is not None and 0 < stop - start <= period  # In a longer stretch a line may be missing.
    }
    content, lost = without_damage(run.losses.read_bytes(), peaks)
    return (content, lost) if lost else None


def mend_losses(run: RunDir) -> str | None:
    """Return what to tell the user, if the file was damaged."""
    if (mended := mended_losses(run)) is None:
        return None
    content, lost = mended
    kept = keep_damaged(run.losses)
    with atomic(run.losses) as temporary:
        temporary.write_bytes(content)
    return (
        f"{run.losses} was damaged. It is kept as {kept.name}. The own losses of {sum(map(len, lost)):,} steps are "
        f"lost, between iter {lost[0][0]} and {lost[-1][-1]}. Steps after the newest checkpoint are recorded again."
    )

"""The tree of runs that began from another's state, by `runner branch` or `sweep.share`."""

import os
from collections import defaultdict
from collections.abc import Iterator

from runner.report.panels import Panel
from runner.report.panels.drawing import BLUE, GREY, PALE, counted, end_mark, label, lanes, line, step_axis
from runner.report.panels.study import Study, last_step
from runner.report.runs import StoredRun

_MOST_LANES = 40


def draw(study: Study) -> Iterator[Panel]:
    runs = {os.path.realpath(run.path): (run, row) for run, row in study.runs}
    forks = {path: fork for path, (run, _) in runs.items() if (fork := _fork(run))}
    if not forks:
        return
    children = defaultdict(list)
    for path, (parent, _) in sorted(forks.items(), key=lambda each: -each[1][1]):  # Late ones first: no lines cross.
        children[parent].append(path)
    lane_of: dict[str, int] = {}
    # A directory that was used again can be its own ancestor, and then no root leads to it.
    waiting = [*(path for path in dict.fromkeys([*runs, *children]) if path in children and path not in forks), *forks]
    while waiting:
        if (path := waiting.pop(0)) not in lane_of:
            lane_of[path] = len(lane_of)
            waiting[:0] = children.get(path, [])

    data, labels, longest = [], [], 0
    for path, lane in list(lane_of.items())[:_MOST_LANES]:
        origin, start = forks.get(path, (None, 0))
        partings = [forks[child][1] for child in children.get(path, [])]
        end = max(start, last_step(runs[path][0])) if path in runs else 0
        if partings and (min(partings) < start or max(partings) > end):
            data.append(line([min(start, *partings), max(end, *partings)], [lane, lane], GREY, 1, "dot"))
        longest = max(longest, end, *partings)
        if path not in runs:
            labels.append(label(f"{study.name(path)} (not in this report)", lane))
            continue
        run, row = runs[path]
        words = [study.name(path), f"{run.status} at step {end:,}"]
        if origin:
            data.append(line([start, start], [lane_of[origin], lane], PALE, 1.5))
            words.append(f"from {study.name(origin)} at step {start:,}")
        changes = run.record.get("parent", {}).get("overrides") or study.setting(row)
        data += [line([start, end], [lane, lane], BLUE, 3), end_mark(end, lane, run.status, [*words, *changes])]
        labels.append(label(" ".join([study.name(path), *changes]), lane, bgcolor="rgba(255,255,255,0.8)"))
    saved = counted(sum(step for _, step in forks.values()), "step")
    note = f"Each line is the steps that a run trained itself, from where it left its parent. That saved {saved}."
    if len(lane_of) > _MOST_LANES:
        note += f" These are the first {_MOST_LANES} of {len(lane_of)} runs."
    yield Panel("Branches", note, lanes(data, len(labels), step_axis(longest), labels))


def _fork(run: StoredRun) -> tuple[str, int] | None:
    """A branch of a job that shared steps has that job's `shared` too."""
    if parent := run.record.get("parent"):
        return os.path.realpath(parent["directory"]), parent["step"]
    if shared := run.record.get("shared"):
        return os.path.realpath(os.path.join(run.path, shared["job"])), shared["step"]
    return None

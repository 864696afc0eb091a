"""Where settings were pruned: each one's score from rung to rung."""

import statistics
from collections import Counter
from collections.abc import Iterator

from runner.config.clock import RUNGS
from runner.report.panels import Panel
from runner.report.panels.drawing import BLUE, PALE, Json, counted, end_mark, figure, hover, line, safe
from runner.report.panels.study import Study, Sweep, last_step, monitor_of, rung_scores

_TITLE = "Where settings were pruned"


def draw(study: Study) -> Iterator[Panel]:
    judged = [sweep for sweep in study.sweeps if rung_scores(sweep, 0)]
    for sweep in judged:
        yield _rungs(study, sweep, f"{_TITLE} in {sweep.name}" if judged[1:] else _TITLE)
    explained = {id(row) for sweep in judged for job in rung_scores(sweep, 0) for row in [sweep.rows[job]]}
    steps = Counter(last_step(run) for run, row in study.runs if run.status == "pruned" and id(row) not in explained)
    if steps:
        where = ", ".join(f"{counted(n, 'run')} at step {step:,}" for step, n in sorted(steps.items()))
        yield Panel(_TITLE, f"Pruned: {where}. No sweep.json has a score under their names.")


def _rungs(study: Study, sweep: Sweep, title: str) -> Panel:
    metric = (monitor_of(sweep) or {}).get("metric", "score")
    rungs = [rung_scores(sweep, rung) for rung in range(RUNGS)]
    kept = {(each["rung"], job) for each in sweep.record["judgements"] for job in each["survivors"]}
    stages = [*(f"rung {rung + 1}" for rung in range(RUNGS)), "end"]
    lines: list[tuple[int, list[Json]]] = []
    for job in rungs[0]:
        row = sweep.rows[job]
        points = {rung: score for rung, scores in enumerate(rungs) if (score := scores.get(job)) is not None}
        finished = [run.record["metrics"].get(metric) for run in row.runs if run.status == "finished"]
        if finals := [value for value in finished if value is not None]:
            points[RUNGS] = statistics.fmean(finals)
        if not points:
            continue
        reached = max(points)
        run = next((run for run in row.runs if run.status == ("finished" if finals else "pruned")), row.runs[0])
        words = [study.name(run.path), f"{run.status} at step {last_step(run):,}"]
        words += [*(f"{stages[x]}: {y:.4g}" for x, y in points.items()), *study.setting(row)]
        went_on = (RUNGS - 1, job) in kept
        dash = "dot" if finals and not went_on else "solid"
        trace = line(list(points), list(points.values()), BLUE if went_on else PALE, 2 if went_on else 1.5, dash)
        trace |= hover(words) | {"mode": "lines+markers", "marker": {"size": 4}}
        lines.append((reached, [trace, end_mark(reached, points[reached], run.status, words)]))
    entered = {(each["rung"], job) for each in sweep.record["judgements"] for job in each["scores"]}
    judged = Counter(rung for rung, _ in entered)  # of the whole sweep, whichever of its jobs the report has
    notes = [
        f"{stages[rung].capitalize()}: {sum(own == rung for own, _ in kept)} of {count} went on."
        for rung, count in sorted(judged.items())
    ]
    if len(rungs[0]) < judged[0]:
        notes.append(f"This report has {len(rungs[0])} of those {judged[0]} settings.")
    notes.append("A grey cross is where a setting was pruned, and a red one its last score before it failed.")
    if any(traces[0]["line"]["dash"] == "dot" for _, traces in lines):
        notes.append("A dotted line finished although it was not chosen.")
    if unscored := len(rungs[0]) - len(lines):
        notes.append(f"Not drawn for lack of a score: {counted(unscored, 'setting')}.")
    data = [trace for _, traces in sorted(lines, key=lambda each: each[0]) for trace in traces]
    if not (values := [y for trace in data for y in trace["y"]]):
        return Panel(title, " ".join(notes))
    is_wide = min(values) > 0 and max(values) > 100 * min(values)  # One that blew up would flatten the rest.
    across = {"tickvals": list(range(len(stages))), "ticktext": stages, "range": [-0.15, RUNGS + 0.15]}
    up = {"title": {"text": safe(metric)}, "type": "log" if is_wide else "linear"}
    return Panel(title, " ".join(notes), figure(data, 340, across, up))

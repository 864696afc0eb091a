"""Which layers were frozen over which steps."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from runner.config.tree import override_key, under
from runner.report.panels import Panel
from runner.report.panels import drawing as d
from runner.report.panels.study import Study, last_step
from runner.report.runs import StoredRun

_MOST_LANES = 48
_MOST_LINES = 24


@dataclass
class Course:
    """Runs that froze alike and ended alike."""

    run: StoredRun
    start: int
    end: int
    setting: list[str]  # what they have in common
    names: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return self.names[0] + (f" +{len(self.names) - 1}" if self.names[1:] else "")

    @property
    def ending(self) -> str:
        return f"{self.run.status} at step {self.end:,}"


def draw(study: Study) -> Iterator[Panel]:
    courses: dict[str, Course] = {}
    for run, row in study.runs:
        stages = run.record.get("stages", [])
        if any(frozen for _, _, frozen in stages) and (end := last_step(run)) > (start := _known_from(run)):
            alike = json.dumps([run.record.get("frozen"), stages, start, end, run.status])
            course = courses.setdefault(alike, Course(run, start, end, study.setting(row)))
            course.names.append(study.name(run.path))
            course.setting = [each for each in course.setting if each in study.setting(row)]
    if named := [course for course in courses.values() if course.run.record.get("frozen")]:
        yield _layers(named)
    if older := [course for course in courses.values() if not course.run.record.get("frozen")]:
        yield _counts(older)


def _known_from(run: StoredRun) -> int:
    """The record is of the rules as they are now, which a resume or a branch may have changed."""
    turns = [*run.record.get("resumes", []), *filter(None, [run.record.get("parent")])]
    changes = (turn for turn in turns if any(under(override_key(each), "freezer") for each in turn["overrides"]))
    return max((turn["step"] for turn in changes), default=0)


def _layers(courses: list[Course]) -> Panel:
    data, labels, lane, drawn = [], [], 0.0, 0
    for course in courses:
        groups = course.run.record["frozen"]
        if drawn and lane + len(groups) > _MOST_LANES:
            break
        drawn += 1
        labels.append(d.label(f"{course.title}, {course.ending}", lane, bold=True))
        lane += 0.5
        if course.setting:
            labels.append(d.label(" ".join(course.setting), lane, font={"size": 12, "color": "#666"}))
            lane += 0.5
        for group in groups:
            names = [*group["names"], *([f"and {group['more']} more"] if group["more"] else [])]
            labels.append(d.label(", ".join(names), lane))
            words = [*names, d.counted(group["elements"], "parameter")]
            for start, end, is_frozen in _stretches(group["steps"], course.start, course.end):
                state = "frozen" if is_frozen else "trained"
                bar = {"type": "bar", "orientation": "h", "base": [start], "x": [end - start], "y": [lane]}
                look = {"width": 0.28, "name": state, "marker": {"color": d.BLUE if is_frozen else d.ORANGE}}
                data.append(bar | look | d.hover([f"{state} from step {start:,} to {end:,}", *words]))
            if course.run.status != "finished":
                data.append(d.end_mark(course.end, lane, course.run.status, [course.title, course.ending]))
            lane += 1
        lane += 0.2
    figure = d.lanes(data, lane - 0.2, d.step_axis(max(course.end for course in courses[:drawn])), labels)
    figure["layout"]["barmode"] = "overlay"
    return Panel("Freezing", f"Blue is frozen, and orange is trained. {_remarks(courses, drawn)}", figure)


def _stretches(frozen: list[list[int]], start: int, end: int) -> Iterator[tuple[int, int, bool]]:
    edges = [start, *(min(max(step, start), end) for span in frozen for step in span), end]
    for index in range(len(edges) - 1):
        if edges[index] < edges[index + 1]:
            yield edges[index], edges[index + 1], index % 2 == 1


def _counts(courses: list[Course]) -> Panel:
    data = []
    for course in courses[:_MOST_LINES]:
        stages = course.run.record["stages"]
        points = {max(step, course.start): trainable for step, trainable, _ in stages if step < course.end}
        points[course.end] = points[max(points)]
        words = [course.title, course.ending, *course.setting]
        trace = d.line(list(points), list(points.values()), d.BLUE, 1.5) | d.hover(words)
        trace["line"]["shape"] = "hv"
        data += [trace, d.end_mark(course.end, points[course.end], course.run.status, words)]
    up = {"title": {"text": "trainable parameters"}, "rangemode": "tozero"}
    figure = d.figure(data, 300, d.step_axis(max(course.end for course in courses[:_MOST_LINES])), up)
    note = "These runs are from an older runner, which recorded how many parameters were frozen and not which."
    return Panel("Freezing, by count", f"{note} {_remarks(courses, _MOST_LINES)}", figure)


def _remarks(courses: list[Course], drawn: int) -> str:
    remarks = ["Each line ends where its run ended, and runs that are alike are drawn once."]
    if any(course.start for course in courses[:drawn]):
        remarks.append("Where a resume or a branch changed the freezer, the line begins there.")
    if left := sum(len(course.names) for course in courses[drawn:]):
        remarks.append(f"Not drawn: {d.counted(left, 'run')} further down the leaderboard.")
    return " ".join(remarks)

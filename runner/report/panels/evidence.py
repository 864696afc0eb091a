"""What `runner eval` has found in the samples: the confusion matrix, the classes, and the suspect and worst samples."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from runner.errors import ConfigError
from runner.report.panels import Panel
from runner.report.panels import drawing as d
from runner.report.panels.study import Study
from runner.store.evidence import EVIDENCE_FILE, EvidenceRecord, Shown, Summary, class_table, interval_text
from runner.system.terminal import shown

_PICTURE = re.compile(r"data:image/(png|jpeg);base64,[\w+/=]+")
_MOST_NUMBERED = 12  # classes, whose counts fit into the cells on a phone


def draw(study: Study) -> Iterator[Panel]:
    """Of the sweep if that was evaluated, or else of the best run that was."""
    runs = [run.path for run, _ in study.runs]
    sweeps = [sweep.name for sweep in study.sweeps if len(sweep.rows) > 1]
    for folder in (*sweeps, *runs):
        if (path := Path(folder, EVIDENCE_FILE)).is_file():
            try:
                record: EvidenceRecord = json.loads(path.read_bytes())
                whose = f"{study.name(folder)}: " if folder in runs and len(runs) > 1 else ""
                panels = [panel for each in record["sets"] for panel in _of_set(each, whose + record["scored"])]
            except (ValueError, KeyError, TypeError) as error:
                raise ConfigError(f"{path} is damaged. Delete it, or run runner eval again.") from error
            yield from panels
            return


def _of_set(summary: Summary, scored: str) -> Iterator[Panel]:
    of = f" of {summary['split']}" if "/" in summary["split"] else ""
    interval = interval_text(summary["interval"]) if summary["interval"] else ""
    if summary["classes"] or interval:
        table = class_table(summary) if summary["classes"] else None
        yield Panel(f"Classes{of}" if table else f"Evaluation{of}", f"{scored} {interval}", table=table)
    if summary["confusion"]:
        note = "A row is a true class, and a column a predicted one. The colour is the share of the row."
        yield Panel(
            f"Confusion matrix{of}", note, _confusion(summary["confusion"], [c["name"] for c in summary["classes"]])
        )
    if summary["suspect"]:
        note = (
            f"{summary['suspects']:,} of {summary['samples']:,} labels are probably wrong: a model that has not "
            "trained on the sample finds another class far more likely. These have the highest loss, and "
            "eval --samples lists all."
        )
        yield _samples(f"Suspect labels{of}", note, summary["suspect"])
    if summary["worst"]:
        note = "The worst first" + ", apart from the suspects" * bool(summary["suspect"])
        yield _samples(
            f"Worst samples{of}", f"{note}. They are part of this file, so whoever gets it sees them.", summary["worst"]
        )


def _confusion(counts: list[list[int]], names: list[str]) -> d.Json:
    heat = {
        "type": "heatmap",
        "z": [[count / (sum(row) or 1) for count in row] for row in counts],
        "text": counts,
        "hovertext": [
            [f"{d.safe(true)} taken for {d.safe(found)}: {count:,}" for found, count in zip(names, row, strict=True)]
            for true, row in zip(names, counts, strict=True)
        ],
        "hoverinfo": "text",
        "colorscale": [[0, "#fff"], [1, d.BLUE]],
        "zmin": 0,
        "zmax": 1,
        "showscale": False,
    } | ({"texttemplate": "%{text}"} if len(names) <= _MOST_NUMBERED else {})
    ticks = {"tickvals": list(range(len(names))), "ticktext": [d.safe(name, 16) for name in names], "showgrid": False}
    across, down = (
        ticks | {"title": {"text": "predicted"}},
        ticks | {"title": {"text": "true"}, "autorange": "reversed"},
    )
    return d.figure([heat], 120 + len(names) * (32 if len(names) <= _MOST_NUMBERED else 14), across, down)


def _samples(title: str, note: str, samples: list[Shown]) -> Panel:
    rows = [{k: v for k, v in each["row"].items() if v is not None and (k, v) != ("count", 1)} for each in samples]
    for row in rows:
        if "input" in row:
            row["input"] = "/".join(Path(str(row["input"])).parts[-2:])
    rows = [
        {k: float(f"{v:.4g}") if isinstance(v, float) and abs(v) < 1000 else v for k, v in row.items()} for row in rows
    ]
    if all(_PICTURE.fullmatch(each["picture"] or "") for each in samples):
        captions = ["\n".join(f"{name}: {shown(value)}" for name, value in row.items()) for row in rows]
        return Panel(
            title, note, pictures=[(text, str(each["picture"])) for text, each in zip(captions, samples, strict=True)]
        )
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return Panel(title, note, table=(columns, [[row.get(name) for name in columns] for row in rows]))

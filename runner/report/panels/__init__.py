"""The report's panels that explain a sweep, a file for each."""

from dataclasses import dataclass, field
from typing import Any

from runner.report.leaderboard import Leaderboard


@dataclass
class Panel:
    """The title, the note and the captions are plain text, which the page escapes."""

    title: str
    note: str
    figure: dict[str, Any] | None = None  # Plotly's, ready for JSON, with its labels escaped
    pictures: list[tuple[str, str]] = field(default_factory=list)  # each one's caption and data URI
    table: tuple[list[str], list[list[object]]] | None = None  # the columns' names, and the rows


def panels(board: Leaderboard) -> list[Panel]:
    """Those that apply to these runs."""
    # Each of these imports `Panel` from here.
    from runner.report.panels import coordinates, evidence, freezing, images, importance, pruning, tree
    from runner.report.panels.study import Study

    study = Study(board)
    kinds = (evidence, importance, coordinates, pruning, tree, freezing, images)
    return [panel for kind in kinds for panel in kind.draw(study)]

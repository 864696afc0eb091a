"""The progress bar in a Jupyter notebook. It is plain HTML, so it needs no widgets and stays in a saved notebook."""

import sys
import time
from html import escape
from typing import Any

from runner.stats.console import bar_text, final_rows
from runner.system.terminal import plain_table, printable, shown

_REDRAW_SECONDS = 0.5


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel. IPython in a terminal is not."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None


class NotebookBar:
    def __init__(self, start: int, total: int) -> None:
        from IPython.display import DisplayHandle

        self.values: dict[str, Any] = {}
        self.step, self.total = start, total
        self.drawn = 0.0
        self.handle = DisplayHandle()
        self.handle.display(self._bar(), raw=True)

    def advance(self, step: int) -> None:
        self.step = step
        if time.monotonic() - self.drawn > _REDRAW_SECONDS:
            self.handle.update(self._bar(), raw=True)
            self.drawn = time.monotonic()

    def close(self) -> None:
        forms = self._bar()
        if rows := final_rows(self.values):
            head = (f"after {self.step} steps", "value")
            body = "".join(_row("td", row) for row in rows)
            forms["text/html"] += f"<table><thead>{_row('th', head)}</thead><tbody>{body}</tbody></table>"
            forms["text/plain"] += "\n" + plain_table(head, rows)
        self.handle.update(forms, raw=True)

    def _bar(self) -> dict[str, str]:
        text = f"{self.step}/{self.total}  {bar_text(self.values)}"
        bar = f'<progress value="{self.step}" max="{self.total}"></progress>'
        return {"text/plain": printable(text), "text/html": f"<div>{bar} {_code(text)}</div>"}


def _row(tag: str, cells: tuple[str, object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_code(shown(cell))}</{tag}>" for cell in cells) + "</tr>"


def _code(text: str) -> str:
    # Outside <code>, Jupyter would typeset what lies between two dollar signs.
    return f"<code>{escape(printable(text))}</code>"

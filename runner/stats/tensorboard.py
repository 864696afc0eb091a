"""TensorBoard event files, written one event for each row rather than one for each value."""

import contextlib
import html
import io
import logging
import os
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from runner.stats.event_files import read_records
from runner.stats.named_arrays import headed
from runner.stats.pictures import arranged, heat_map
from runner.stats.reporter import RunInfo
from runner.system.files import atomic

log = logging.getLogger(__name__)
_BUFFER_SECONDS = 2
_MOST_CELLS = 2500  # of a matrix that is shown as a table too


class TensorBoard:
    def __init__(self, run: RunInfo, graph: bool = True) -> None:
        directory = run.directory / "tensorboard"
        directory.mkdir(exist_ok=True)
        earlier = sorted(directory.glob("events.out.tfevents.*"))
        for path in earlier:
            _rewind(path, run.start)
        self.wants_graph, self.has_pillow = graph, True
        self.file = (directory / f"events.out.tfevents.{int(time.time())}.{len(earlier):04}").open("wb")
        self.records = RecordWriter(self.file)
        self.rows: list[tuple[int, float, dict[str, float]]] = []
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # This makes a TensorBoard that is already open drop those steps too.
        self._write(Event(wall_time=time.time(), step=run.start, session_log={"status": SessionLog.START}))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        now = time.time()
        self.rows.append((step, now, values))
        if now - self.flushed > _BUFFER_SECONDS:
            self.flush()

    def images(self, step: int, name: str, images: list[torch.Tensor]) -> None:
        """`images` are uint8, of shape (C, H, W)."""
        self._pictures(step, arranged(name, images))

    def matrix(self, step: int, name: str, rows: list[list[float]]) -> None:
        self._pictures(step, {f"{name}/heat_map": heat_map(rows)})
        if len(rows) * len(rows[0]) <= _MOST_CELLS:
            table = headed([[f"{value:.7g}" for value in row] for row in rows], rows)
            self._strings(step, name, [[_literal(str(cell)) for cell in row] for row in table])

    def text(self, step: int, name: str, text: str) -> None:
        # TensorBoard reads text as Markdown, which leaves a <pre> alone but for the fences of a code block.
        self._strings(step, name, f"<pre>{html.escape(text).replace('`', '&#96;').replace('~', '&#126;')}</pre>")

    def graph(self, model: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if not self.wants_graph:
            return
        try:
            from torch.utils.tensorboard._pytorch_graph import graph

            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
                definition, _ = graph(model, inputs, use_strict_trace=False)
        except Exception as error:
            log.info(f"TensorBoard gets no graph: the model cannot be traced ({type(error).__name__}).")
            return
        self._write(Event(wall_time=time.time(), graph_def=definition.SerializeToString()))

    def flush(self) -> None:
        rows, self.rows = self.rows, []
        for step, moment, values in rows:
            event = Event(wall_time=moment, step=step)
            add = event.summary.value.add
            for name, value in values.items():
                add(tag=name, simple_value=value)
            self.records.write(event.SerializeToString())
        self.file.flush()
        self.flushed = time.time()

    def close(self, status: str) -> None:
        with self.file:
            self.flush()

    def _pictures(self, step: int, pictures: dict[str, torch.Tensor]) -> None:
        from torch.utils.tensorboard.summary import image

        try:
            for tag, picture in pictures.items() if self.has_pillow else ():
                self._summary(step, image(tag, picture, dataformats="CHW"))
        except ImportError:
            self.has_pillow = False
            log.info('TensorBoard gets no images without Pillow: pip install ".[vision]"')

    def _strings(self, step: int, name: str, strings: str | list[list[str]]) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        self._summary(step, text_pb(name, strings))

    def _summary(self, step: int, summary: Summary) -> None:
        self.flush()  # The rows that wait are of earlier steps.
        self._write(Event(wall_time=time.time(), step=step, summary=summary))

    def _write(self, event: Event) -> None:
        self.records.write(event.SerializeToString())
        self.flush()


def _literal(text: str) -> str:
    """TensorBoard reads a cell as Markdown."""
    return "".join(letter if letter.isalnum() or letter in " .+-" else f"&#{ord(letter)};" for letter in text)


def _rewind(path: Path, step: int) -> None:
    """Remove from an event file the events of `step` and later, and one that a kill cut short."""
    records = []
    with contextlib.suppress(DecodeError):
        for record, event in read_records(path):
            if Event.FromString(event).step < step:
                records.append(record)
    kept = b"".join(records)
    if path.read_bytes().startswith(kept):
        os.truncate(path, len(kept))
    else:  # An event came before the row of an earlier step.
        with atomic(path) as temporary:
            temporary.write_bytes(kept)

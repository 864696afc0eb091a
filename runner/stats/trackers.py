"""MLflow and Weights & Biases. A resumed run continues its entry in either."""

import csv
import html
import io
import logging
import os
import queue
import re
import secrets
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from filelock import FileLock
from torch import Tensor

from runner.config.tree import flatten
from runner.errors import require
from runner.stats.named_arrays import NamedRows, headed
from runner.stats.pictures import arranged, heat_map
from runner.stats.reporter import RunInfo
from runner.system.files import write_text

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)
_CLOSE_SECONDS = 30
_QUEUE_SIZE = 10_000
_MEDIA_BYTES = 2**28  # that may wait for the service


class Remote:
    """Talks to a service from a thread, so that one that is slow or away never holds up a step."""

    is_service = True

    def __init__(self) -> None:
        self._rows: queue.Queue[Callable[[], None] | str] = queue.Queue(maxsize=_QUEUE_SIZE)
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def connect(self) -> None:
        raise NotImplementedError

    def send(self, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def finish(self, status: str) -> None:
        raise NotImplementedError

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self._put(partial(self.send, step, values))

    def close(self, status: str) -> None:
        self._rows.put_nowait(status)
        waiting = None
        while self._thread.is_alive():
            if waiting == (waiting := self._rows.qsize()):
                raise TimeoutError(f"no answer for {_CLOSE_SECONDS} s")
            self._thread.join(_CLOSE_SECONDS)
        if self._error:
            raise self._error

    def _put(self, task: Callable[[], None]) -> None:
        if self._error:
            raise self._error
        self._rows.put_nowait(task)

    def _serve(self) -> None:
        try:
            self.connect()
            while not isinstance(row := self._rows.get(), str):
                row()
            self.finish(row)
        except Exception as error:
            self._error = error


class RemoteWithMedia(Remote):
    """Also takes images, matrices and text. One that cannot be sent is left out with a warning; numbers go on."""

    def __init__(self) -> None:
        self._bytes_put = self._bytes_sent = 0  # Each is written by one thread only.
        self._left_out: set[str] = set()
        super().__init__()

    def send_images(self, step: int, name: str, images: list[Tensor]) -> None:
        raise NotImplementedError

    def send_matrix(self, step: int, name: str, rows: list[list[float]]) -> None:
        raise NotImplementedError

    def send_text(self, step: int, name: str, text: str) -> None:
        raise NotImplementedError

    def images(self, step: int, name: str, images: list[Tensor]) -> None:
        self._put_media(name, sum(image.numel() for image in images), partial(self.send_images, step, name, images))

    def matrix(self, step: int, name: str, rows: list[list[float]]) -> None:
        self._put_media(name, 32 * sum(map(len, rows)), partial(self.send_matrix, step, name, rows))

    def text(self, step: int, name: str, text: str) -> None:
        self._put_media(name, len(text), partial(self.send_text, step, name, text))

    def _put_media(self, name: str, size: int, send: Callable[[], None]) -> None:
        def task() -> None:
            try:
                send()
            except Exception as error:  # Files often go to another store than numbers, which may fail alone.
                self._leave_out(name, repr(error))
            self._bytes_sent += size

        if self._bytes_put - self._bytes_sent > _MEDIA_BYTES or self._rows.qsize() > _QUEUE_SIZE // 2:
            self._leave_out(name, "The service is behind. Log it less often.")
        else:
            self._bytes_put += size
            self._put(task)

    def _leave_out(self, name: str, reason: str) -> None:
        if name not in self._left_out:
            self._left_out.add(name)
            log.warning(f'The logger skipped a value of "{name}", and may skip more. {reason}')


class MLflow(RemoteWithMedia):
    def __init__(self, run: RunInfo, experiment: str = "runner", tracking_uri: str | None = None) -> None:
        self.mlflow = require("mlflow", "mlflow")
        self.run, self.experiment = run, experiment
        self.uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
        super().__init__()

    def connect(self) -> None:
        id_file = self.run.directory / "mlflow_run_id"
        with _one_at_a_time(self.uri):
            self.client = self.mlflow.MlflowClient(self.uri)
            experiment = None if id_file.exists() else self._experiment_id()
        self.sent = -1
        if id_file.exists():
            self.id = id_file.read_text()
            self.client.update_run(self.id, status="RUNNING")
            # MLflow cannot delete a point, so steps that it has are not sent again.
            self.sent = max((m.step for m in self.client.get_metric_history(self.id, "loss")), default=-1)
            return
        self.id = self.client.create_run(experiment, run_name=_name(self.run)).info.run_id
        write_text(id_file, self.id)
        params = [self.mlflow.entities.Param(_key(k), str(v)[:6000]) for k, v in flatten(self.run.config).items()]
        self.client.log_batch(self.id, params=params)

    def _experiment_id(self) -> str:
        if found := self.client.get_experiment_by_name(self.experiment):
            return found.experiment_id
        try:
            return self.client.create_experiment(self.experiment)
        except self.mlflow.MlflowException:  # On a server, another job may have come between.
            if found := self.client.get_experiment_by_name(self.experiment):
                return found.experiment_id
            raise

    def send(self, step: int, values: dict[str, float]) -> None:
        if step > self.sent:
            now = int(time.time() * 1000)
            metrics = [self.mlflow.entities.Metric(_key(k), v, now, step) for k, v in values.items()]
            self.client.log_batch(self.id, metrics=metrics)

    def send_images(self, step: int, name: str, images: list[Tensor]) -> None:
        for title, picture in arranged(name, images).items():
            self._send_picture(step, title, picture)

    def send_matrix(self, step: int, name: str, rows: list[list[float]]) -> None:
        csv.writer(lines := io.StringIO(), lineterminator="\n").writerows(headed(rows, rows))
        self.client.log_text(self.id, lines.getvalue(), f"matrices/{_path(name)}/{step:08}.csv")
        self._send_picture(step, f"{name}/heat_map", heat_map(rows))

    def send_text(self, step: int, name: str, text: str) -> None:
        self.client.log_text(self.id, text, f"text/{_path(name)}/{step:08}.txt")

    def _send_picture(self, step: int, title: str, picture: Tensor) -> None:
        if step > self.sent:  # Unlike a file, it would not replace the one that is there.
            self.client.log_image(self.id, _pillow(picture), key=_path(title), step=step, synchronous=True)

    def finish(self, status: str) -> None:
        self.client.set_terminated(
            self.id, {"finished": "FINISHED", "interrupted": "KILLED", "paused": "KILLED"}.get(status, "FAILED")
        )


class WandB(RemoteWithMedia):
    def __init__(
        self,
        run: RunInfo,
        project: str = "runner",
        entity: str | None = None,
        mode: Literal["online", "offline"] | None = None,
    ) -> None:
        self.wandb = require("wandb", "wandb")
        self.run, self.options = run, {"project": project, "entity": entity, "mode": mode}
        super().__init__()

    def connect(self) -> None:
        id_file = self.run.directory / "wandb_run_id"
        if not id_file.exists():
            write_text(id_file, secrets.token_hex(4))
        self.entry = self.wandb.init(
            id=id_file.read_text(),
            resume="allow",
            name=_name(self.run),
            dir=self.run.directory,
            config=self.run.config,
            settings=self.wandb.Settings(console="off", silent=True),
            **self.options,
        )

    def send(self, step: int, values: Mapping[str, object]) -> None:
        if step >= self.entry.step:  # Its steps only go forward.
            self.entry.log(values, step=step)

    def send_images(self, step: int, name: str, images: list[Tensor]) -> None:
        self.send(step, {name: [self.wandb.Image(_pillow(picture)) for picture in arranged(name, images).values()]})

    def send_matrix(self, step: int, name: str, rows: list[list[float]]) -> None:
        columns, *data = headed(rows, rows if isinstance(rows, NamedRows) else NamedRows(rows, {}))
        self.send(step, {name: self.wandb.Table(columns=columns, data=data)})
        self.send(step, {f"{name}/heat_map": self.wandb.Image(_pillow(heat_map(rows)))})

    def send_text(self, step: int, name: str, text: str) -> None:
        self.send(step, {name: self.wandb.Html(f"<pre>{html.escape(text)}</pre>")})

    def finish(self, status: str) -> None:
        self.entry.finish(exit_code=int(status not in ("finished", "paused")))


def _one_at_a_time(uri: str) -> AbstractContextManager[object]:
    """Lock a local store: its first client creates its tables or folders, which two cannot do at once."""
    if uri.startswith(("http:", "https:", "databricks")):
        return nullcontext()
    if uri.startswith("sqlite:///"):  # Beside it, where the jobs of other machines see it too.
        return FileLock(uri.removeprefix("sqlite:///").partition("?")[0] + ".lock")
    return FileLock(Path(tempfile.gettempdir(), f"runner-mlflow-{os.getuid()}-{zlib.crc32(uri.encode()):x}.lock"))


def _name(run: RunInfo) -> str:
    return "/".join(run.directory.parts[-2:])


def _key(name: str) -> str:
    """`name` in the characters that MLflow accepts."""
    return re.sub(r"[^\w./ -]", "_", name)


def _path(name: str) -> str:
    """`name` as a path among MLflow's files: ASCII, with no part that begins with a dot, and apart from other names."""
    return re.sub(r"[^\w./ -]|(?<![^/])\.", lambda match: f"_{ord(match[0]):x}", name, flags=re.ASCII)


def _pillow(picture: Tensor) -> "Image":
    return require("PIL.Image", "vision").fromarray(picture.cpu().expand(3, -1, -1).permute(1, 2, 0).numpy())

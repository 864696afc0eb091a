"""MLflow and Weights & Biases. A resumed run continues its entry in either."""

import os
import queue
import re
import secrets
import threading
import time
from typing import Literal

from runner.config.tree import flatten
from runner.errors import require
from runner.files import write_text
from runner.stats.reporter import RunInfo

_Row = tuple[int, dict[str, float]]
_CLOSE_SECONDS = 30


class Remote:
    """Talks to a service from a thread, so that one that is slow or away never holds up a step."""

    def __init__(self) -> None:
        self._rows: queue.Queue[_Row | str] = queue.Queue(maxsize=10_000)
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
        if self._error:
            raise self._error
        self._rows.put_nowait((step, values))

    def close(self, status: str) -> None:
        self._rows.put_nowait(status)
        waiting = None
        while self._thread.is_alive():
            if waiting == (waiting := self._rows.qsize()):
                raise TimeoutError(f"no answer for {_CLOSE_SECONDS} s")
            self._thread.join(_CLOSE_SECONDS)
        if self._error:
            raise self._error

    def _serve(self) -> None:
        try:
            self.connect()
            while not isinstance(row := self._rows.get(), str):
                self.send(*row)
            self.finish(row)
        except Exception as error:
            self._error = error


class MLflow(Remote):
    def __init__(self, run: RunInfo, experiment: str = "runner", tracking_uri: str | None = None) -> None:
        self.mlflow = require("mlflow", "mlflow")
        self.run, self.experiment = run, experiment
        self.uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
        super().__init__()

    def connect(self) -> None:
        self.client = self.mlflow.MlflowClient(self.uri)
        id_file = self.run.directory / "mlflow_run_id"
        self.sent = -1
        if id_file.exists():
            self.id = id_file.read_text()
            self.client.update_run(self.id, status="RUNNING")
            # MLflow cannot delete a point, so steps that it has are not sent again.
            self.sent = max((m.step for m in self.client.get_metric_history(self.id, "loss")), default=-1)
            return
        found = self.client.get_experiment_by_name(self.experiment)
        experiment = found.experiment_id if found else self.client.create_experiment(self.experiment)
        self.id = self.client.create_run(experiment, run_name=_name(self.run)).info.run_id
        write_text(id_file, self.id)
        params = [self.mlflow.entities.Param(_key(k), str(v)[:6000]) for k, v in flatten(self.run.config).items()]
        self.client.log_batch(self.id, params=params)

    def send(self, step: int, values: dict[str, float]) -> None:
        if step > self.sent:
            now = int(time.time() * 1000)
            metrics = [self.mlflow.entities.Metric(_key(k), v, now, step) for k, v in values.items()]
            self.client.log_batch(self.id, metrics=metrics)

    def finish(self, status: str) -> None:
        self.client.set_terminated(self.id, {"finished": "FINISHED", "interrupted": "KILLED"}.get(status, "FAILED"))


class WandB(Remote):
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

    def send(self, step: int, values: dict[str, float]) -> None:
        if step >= self.entry.step:  # Its steps only go forward.
            self.entry.log(values, step=step)

    def finish(self, status: str) -> None:
        self.entry.finish(exit_code=int(status != "finished"))


def _name(run: RunInfo) -> str:
    return "/".join(run.directory.parts[-2:])


def _key(name: str) -> str:
    """`name` in the characters that MLflow accepts."""
    return re.sub(r"[^\w./ -]", "_", name)

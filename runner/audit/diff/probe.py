"""What the ranks do in a diff: a few digests for each step, and all the tensors of the last one."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from runner.assembly.assemble import Assembly
from runner.assembly.data.facts import is_stream
from runner.audit.diff.passes import PassWatch, Value, root_name
from runner.audit.diff.shelf import Shelf, normalized
from runner.audit.replay.losses import sample_of
from runner.audit.session import Job
from runner.audit.states import flat
from runner.checkpoint.attributes.encoding import digest
from runner.data.origins import origin_of
from runner.engine.objective import Objective
from runner.protocols import Batch, Row
from runner.tensors.sharded import is_sharded, whole

WEIGHTS, GRADIENTS, AVERAGE = "weights", "gradients", "moving average"
Files = dict[str, Path]  # by the tensor's name
Fields = dict[str, Path | str]  # of a sample: its tensors and its texts


@dataclass
class Round:
    """The passes that lead to one gradient. A step has several with several objectives, or with a closure."""

    weights: Files  # before it
    passes: list[list[Value]] = field(default_factory=list)  # by rank; empty if they were not watched
    gradients: Files | None = None  # None: a compiled graph has kept them to itself


@dataclass
class Trace:
    """One step, in full."""

    model: str
    precision: str
    is_compiled: bool
    cut: list[list[int]]  # the number of samples in each pass of each rank
    samples: list[Fields]  # in the order of the global batch
    rows: list[Row]  # the index and origin of each; empty if the batch cannot be cut, and `samples` are whole passes
    options: dict[str, dict[str, object]]  # of each parameter's group in the optimizer
    rounds: list[Round]
    layers: dict[str, str]  # the class and the arguments of each module
    after: dict[str, Files] = field(default_factory=dict)  # by kind: the weights, and each of the optimizer's states


@dataclass
class Probed:
    start: int
    digests: dict[str, "array[int]"]  # for each kind of tensor, one for each step from `start`; 0 where it had none
    trace: Trace | None


class Probe:
    """A step lasts until the next begins, so that it includes what callbacks and the moving average do."""

    def __init__(self, step: int, shelf: Shelf, eagerly: bool = False) -> None:
        """`step` is the last, which is traced. Compiled passes show their layers only if it is taken `eagerly`."""
        self.step, self.shelf, self.eagerly = step, shelf, eagerly

    def attach(self, assembly: Assembly, job: Job) -> None:
        assert assembly.trainer
        self.trainer, self.experiment, self.job = assembly.trainer, assembly.experiment, job
        self.train_step, self.group = self.trainer.train_step, self.trainer.run.group
        self.found = Probed(job.start, {}, None)
        self.current: int | None = None
        self.passes: PassWatch | None = None
        self.latest: dict[str, int] = {}  # each weight's digest
        self.train_step.watchers.append(self._around)
        self.train_step.on_gradients.append(self._note_gradients)

    def finish(self) -> Probed:
        self._end_step()
        if trace := self.found.trace:
            trace.after = {kind: self._files(tensors) for kind, tensors in self._state().items()}
        return self.found

    @contextmanager
    def _around(self, step: int, batch: Batch) -> Iterator[None]:
        self._end_step()
        self.current = step
        with ExitStack() as stack:
            if step == self.step:
                self.found.trace = trace = self._begin_trace(batch)
                if self.eagerly or not trace.is_compiled:
                    self.passes = PassWatch(self.train_step.task_module, self.shelf)
                    stack.enter_context(self.train_step.eagerly())
                    stack.enter_context(self.passes.watching())
            yield

    def _end_step(self) -> None:
        """Names and order do not count in a digest, nor do weights that stay as they are, such as an unused layer's."""
        for kind, tensors in self._state().items():
            digests = {name: self._digest(tensor) for name, tensor in tensors.items()}
            if kind in (WEIGHTS, AVERAGE):
                now = {f"{kind} {name}": value for name, value in digests.items()}
                digests = {name: value for name, value in now.items() if value != self.latest.get(name)}
                self.latest |= now
            self._add(kind, digests.values())

    def _note_gradients(self, objective: Objective) -> None:
        gradients = {self.names[p]: p.grad for p in objective.parameters if p.grad is not None and p in self.names}
        self._add(GRADIENTS, map(self._digest, gradients.values()))
        if trace := self.found.trace:
            if trace.rounds[-1].gradients is not None:
                trace.rounds.append(Round(self._files({name: p for p, name in self.names.items()})))
            trace.rounds[-1].gradients = self._files(gradients)
            trace.rounds[-1].passes = self.group.gather(self.passes.take()) if self.passes else []

    def _add(self, kind: str, digests: Iterable[int]) -> None:
        total = sum(digests)
        if self.current is not None:
            series, at = self.found.digests.setdefault(kind, array("Q")), self.current - self.found.start
            series.extend([0] * (at + 1 - len(series)))
            series[at] = (series[at] + total) % 2**64 or 1

    def _digest(self, tensor: Tensor) -> int:
        tensor = whole(tensor.detach())
        return int.from_bytes(digest(normalized(tensor))[:8]) if self.group.leader else 0

    def _files(self, tensors: dict[str, Tensor]) -> Files:
        gathered = ((name, whole(tensor.detach())) for name, tensor in tensors.items())
        return {name: self.shelf.keep(tensor) for name, tensor in gathered if self.group.leader}

    def _state(self) -> dict[str, dict[str, Tensor]]:
        run, state = self.trainer.run, defaultdict[str, dict[str, Tensor]](dict)
        state[WEIGHTS] = {name: value for name, value in run.model.state_dict().items() if torch.is_tensor(value)}
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in run.model.named_parameters()}
        for update in (update for objective in self.train_step.objectives for update in objective.updates):
            for parameter in update.parameters:
                if parameter not in self.names:
                    self.names[parameter] = f"the task's parameter {len(self.names)}"
                    state[WEIGHTS][self.names[parameter]] = parameter
                for key, value in flat(update.optimizer.state.get(parameter, {}), "optimizer"):
                    if isinstance(value, Tensor) and value.ndim and (type(value) is Tensor or is_sharded(value)):
                        state[key][self.names[parameter]] = value
        if run.ema:
            state[AVERAGE] = dict(run.ema.average)
        return state

    def _begin_trace(self, batch: Batch) -> Trace:
        trainer, settings = self.trainer, self.trainer.settings.trainer
        samples, are_single = self._samples(batch)
        indices = trainer.samples_of(self.step) if are_single else []
        dataset = None if is_stream(self.experiment.train) else trainer.run.train_set
        rows = [{"index": index, **origin_of(dataset, index)} for index in indices]
        return Trace(
            model=root_name(trainer.run.model),
            precision=settings.precision,
            is_compiled=bool(settings.compile),
            cut=self.group.gather([size for _, size in batch.parts]),
            samples=samples,
            rows=rows if len(rows) == len(samples) else [],
            options=self._options(),
            rounds=[Round(self._files(self._state()[WEIGHTS]))],
            layers={name: f"{root_name(m)}({m.extra_repr()})" for name, m in trainer.run.model.named_modules()},
        )

    def _samples(self, batch: Batch) -> tuple[list[Fields], bool]:
        """Those of all ranks, and whether they are single samples rather than whole passes."""
        try:
            parts = [[sample_of(part, index, size) for index in range(size)] for part, size in batch.parts]
        except TypeError:
            parts = None
        if not (are_single := all(self.group.gather(parts is not None))) or parts is None:
            parts = [[part] if size else [] for part, size in batch.parts]
        ranks = self.group.gather([[self._fields(sample) for sample in part] for part in parts])
        turns = ranks if self.trainer.settings.trainer.slices else zip(*ranks, strict=True)
        return [sample for turn in turns for part in turn for sample in part], are_single

    def _fields(self, sample: object) -> Fields:
        fields: Fields = {}
        for name, value in flat(sample, "batch"):
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                value = torch.from_numpy(value.copy())
            if isinstance(value, Tensor) and not value.is_nested:
                fields[name] = self.shelf.keep(value)
            elif isinstance(value, str | bytes | int | float):
                fields[name] = repr(value)
        return fields

    def _options(self) -> dict[str, dict[str, object]]:
        found: dict[str, dict[str, object]] = {}
        for update in (update for objective in self.train_step.objectives for update in objective.updates):
            for group in update.optimizer.param_groups:
                values = ((key, v.tolist() if torch.is_tensor(v) else v) for key, v in group.items())
                options: dict[str, object] = {k: v for k, v in values if isinstance(v, int | float | tuple)}
                found |= {self.names[parameter]: options for parameter in group["params"] if parameter in self.names}
        return found

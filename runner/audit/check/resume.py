"""`resume`: comparing the last steps of a short run with the same steps after a resume."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from runner.assembly.assemble import Assembly
from runner.audit.check.calls import Layers, Trace, first_place
from runner.audit.check.verdict import Verdict
from runner.audit.session import Job
from runner.audit.states import OF_UPDATES, state_differences
from runner.errors import listed
from runner.loader.iterable.checksum import checksum
from runner.protocols import Batch
from runner.system.internals import tree_map_only

_FIX = (
    "Look for a value that changes in a global variable or a closure, a load_state_dict that leaves something out, or "
    "a random generator without a seed."
)


class Steps:
    """A watcher that notes enough of each step to say where two runs part."""

    def __init__(self) -> None:
        self.batches: dict[int, int] = {}  # their checksums
        self.traces: dict[int, Trace] = {}

    def attach(self, assembly: Assembly, job: Job) -> None:
        assert assembly.trainer
        self.trainer, self.start = assembly.trainer, job.start
        self.trainer.train_step.watchers.append(self._around)

    def finish(self) -> None:
        trainer = self.trainer
        self.doubts = [f"{trainer.why_inexact}."] if trainer.why_inexact else []
        if not trainer.attributes:
            self.doubts.append("With checkpoint.attributes=false, only what is in a state_dict is saved.")
        elif unsaved := trainer.attributes.found["unsaved"]:
            self.doubts.append(f"No checkpoint holds {listed(unsaved)}.")
        self.may_vary = trainer.run.group.device.type != "cpu" and not trainer.settings.trainer.deterministic
        del self.trainer  # The next run needs the memory.

    @contextmanager
    def _around(self, step: int, batch: Batch) -> Iterator[None]:
        self.batches[step] = checksum(tree_map_only(Tensor, Tensor.cpu, batch.parts), 0)
        with Layers(self.trainer.run.model).tracing(_summed) as self.traces[step]:
            yield


def _summed(tensor: Tensor) -> Tensor | None:
    return torch.func.debug_unwrap(tensor).detach().abs().sum(dtype=torch.float32).nan_to_num()


def _differ(one: Tensor | None, other: Tensor | None) -> bool:
    return one is not None and other is not None and bool(one != other)


def compare(unbroken: Steps, resumed: Steps, expected: Mapping[str, Any], found: Mapping[str, Any]) -> Verdict:
    """`expected` and `found` are the last checkpoints of the two."""
    start = f"After a resume at step {resumed.start},"
    if not (differences := list(state_differences(expected, found))):
        return Verdict(True, f"{start} the state after {found['step']} steps has the same bits.")
    # The weights follow whatever else differs, so that says more.
    name, how = min(differences, key=lambda difference: difference[0].startswith(OF_UPDATES))
    where, fix = f"the state differs in {name}: {how}.", _FIX
    for step, batch in resumed.batches.items():
        if batch != unbroken.batches[step]:
            where = f"data.train gives another batch at step {step}."
            fix = "Draw from torch's or NumPy's global generator, which runner seeds, and keep no count of reads."
            break
        if resumed.may_vary:
            return Verdict(None, "On this device the same bits need trainer.deterministic=true. Check with that.")
        if place := first_place(unbroken.traces[step], resumed.traces[step], _differ):
            if step == resumed.start:
                where = f"that step gets the same batch, and first computes other values {place}."
            break
    return Verdict(False, " ".join([start, where, *unbroken.doubts, fix]))

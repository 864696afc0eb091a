"""Letting all ranks learn at once what users' code did on one of them: fail, stop the run, or log."""

from datetime import timedelta

import torch
import torch.distributed as dist

from runner.engine.run import Run
from runner.errors import RunError

_PATIENCE = timedelta(seconds=10)


class FailedElsewhere(RunError):
    """Another rank has failed, and reports why."""


class Consensus:
    """Every rank must make one at the same point."""

    def __init__(self, run: Run, timeout_minutes: float) -> None:
        self.run = run
        # A channel of its own, because the others may be waiting in a collective that a failed rank never reached.
        timeout = timedelta(minutes=timeout_minutes)
        self.channel = dist.new_group(backend="gloo", timeout=timeout) if run.group.size > 1 else None

    def reach(self) -> None:
        """Called by all ranks after users' code has run."""
        if self.channel is None:
            return
        run = self.run
        assert run.journal
        failed, stopped, logged = self._vote([False, run.stop_reason is not None, run.journal.in_use])
        run.journal.in_use = logged
        if failed:
            raise FailedElsewhere("Another rank has failed.")
        if stopped:
            run.stop_reason = next(reason for reason in run.group.gather(run.stop_reason) if reason is not None)

    def announce_failure(self) -> bool:
        """In place of `reach`. False if the others do not come, and so cannot help to save."""
        if self.channel is None:
            return True
        assert self.run.journal
        try:
            self.run.journal.in_use = self._vote([True, False, self.run.journal.in_use], _PATIENCE)[2]
        except RuntimeError:
            return False
        return True

    def _vote(self, flags: list[bool], patience: timedelta | None = None) -> list[bool]:
        votes, options = torch.tensor(flags, dtype=torch.uint8), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
        if patience:
            options.timeout = patience
        assert isinstance(self.channel, dist.ProcessGroup)
        self.channel.allreduce([votes], options).wait()
        return [bool(vote) for vote in votes.tolist()]

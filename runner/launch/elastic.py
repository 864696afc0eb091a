"""Elastic training. Whenever a node joins or leaves, a new round of ranks starts from the last checkpoint.

Torchrun's own loop counts a lost node as a failure, overlooks one that falls silent, gives ranks 30 s to save, and
ends the run for all when one agent goes. So this agent has a loop of its own around torchrun's steps.
"""

import logging
import os
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousGracefulExitError,
    RendezvousTimeoutError,
)

from runner.config.secrets import environment
from runner.config.spec import RunSpec
from runner.errors import ConfigError
from runner.launch.announce import how_to_resume
from runner.launch.elastic_rendezvous import STORE_ERRORS, ElasticRendezvous
from runner.launch.outcome import EXIT_BYSTANDER, Outcome, record_end
from runner.launch.rendezvous import CONNECTION_HINT, UNSHARED_STORE
from runner.launch.signals import StopSignals
from runner.launch.torchrun import as_agent, failure_of, noted_run, rank_main, rank_start_method, watched
from runner.stats.console import Log
from runner.store.record import Status
from runner.store.run_dir import RunDir, locked

log = logging.getLogger(__name__)
_MOST_LOSSES = 3  # times that the same nodes may lose contact for no known reason


def launch_elastic(spec: RunSpec, nproc: int, supervised: bool) -> Outcome:
    variables = {UNSHARED_STORE: "1", "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGQUIT"}
    with as_agent(supervised) as (scratch, stop, console), environment(variables):
        node = _Node(spec, nproc, scratch, stop, console)
        with watched(stop, node.stopped_while_waiting):
            outcome = node.attend()
        return replace(outcome, directory=outcome.directory or (str(node.run.path) if node.run else None))


class _Agent(LocalElasticAgent):
    """Torchrun's agent for one round. It has no public way to run its steps one by one, hence the private names."""

    def meet(self) -> None:
        self._rendezvous(self._worker_group)

    def start(self, *arguments: object) -> None:
        group = self._worker_group
        group.spec.args = arguments
        for local_rank, pid in self._start_workers(group).items():
            group.workers[local_rank].id = pid

    def result(self) -> RunResult | None:
        result = self._monitor_workers(self._worker_group)
        return None if result.state == WorkerState.HEALTHY else result

    def ask_to_save(self) -> None:
        for worker in self._worker_group.workers:
            with suppress(ProcessLookupError):
                os.kill(worker.id, signal.SIGTERM)

    def kill(self) -> None:
        self._shutdown(signal.SIGKILL)

    def wait_for_peers(self) -> None:
        self._exit_barrier()

    def is_last_to_leave(self) -> bool:
        group = self._worker_group
        assert group.store is not None
        return group.store.add("runner/leaving", 1) == group.group_world_size


class _Node:
    def __init__(self, spec: RunSpec, nproc: int, scratch: Path, stop: StopSignals, console: Log) -> None:
        self.spec, self.nproc, self.scratch, self.stop, self.console = spec, nproc, scratch, stop, console
        self.launcher = spec.settings.launcher
        self.logs = DefaultLogsSpecs(log_dir=str(scratch))  # Shared by all rounds: it notes the run's directory.
        self.run: RunDir | None = None
        self.waiting = True
        self.losses: Counter[object] = Counter()

    def attend(self) -> Outcome:
        while True:
            try:
                self.waiting = True
                return self._attend(ElasticRendezvous(self.launcher))
            except SignalException as error:  # SIGQUIT, which does not wait for a save.
                return Outcome(128 + error.sigval)
            except RendezvousTimeoutError as error:
                return self._give_up(
                    f"launcher.nnodes={self.launcher.nnodes}: too few nodes met at {self.launcher.rdzv_endpoint} "
                    f"within launcher.timeout_minutes={self.launcher.timeout_minutes:g}. {error}".rstrip()
                )
            except STORE_ERRORS as error:
                if self.stop.number:
                    return self._interrupted()
                log.warning(f"Lost the rendezvous at {self.launcher.rdzv_endpoint} ({type(error).__name__}).")
                time.sleep(1)

    def stopped_while_waiting(self) -> bool:
        """Called by the watching thread after a stop signal. If this is true, that thread ends the process."""
        if self.waiting:
            self._interrupted()
        return self.waiting

    def _attend(self, rendezvous: ElasticRendezvous) -> Outcome:
        try:
            while not (outcome := self._round(rendezvous)):
                pass
            return outcome
        except (RendezvousClosedError, RendezvousGracefulExitError):
            failure = rendezvous.read("failure")
            log.log(logging.ERROR if failure else logging.INFO, f"The run has ended on another node. {failure or ''}")
            rendezvous.close()
            return Outcome(1 if failure else 0, message=failure or "")
        finally:
            rendezvous.leave()

    def _round(self, rendezvous: ElasticRendezvous) -> Outcome | None:
        """Runs one round of ranks. Returns None if this node is to take part in another."""
        agent = _Agent(
            WorkerSpec("runner", self.nproc, rendezvous.handler, entrypoint=rank_main),
            self.logs,
            rank_start_method(),
            exit_barrier_timeout=15,
        )
        self.waiting = True
        self._share_directory(rendezvous)
        agent.meet()
        members = rendezvous.members()
        self._share_directory(rendezvous)
        self.waiting = False
        spec = replace(self.spec, directory=str(self.run.path), resume=True) if self.run else self.spec
        try:
            agent.start(spec, os.getpid(), True)
            result = self._follow(agent, rendezvous, members)
        finally:
            agent.kill()
            self.run = self.run or noted_run(self.scratch)
        if result and not result.is_failed():
            outcome: Outcome = max(result.return_values.values(), key=lambda outcome: outcome.code)
            if outcome.code <= 128:  # Not a signal: every rank has come to the same end.
                return self._end(agent, rendezvous, members, outcome)
        if self.stop.number:
            return self._leave(agent)
        return self._after_failure(rendezvous, members, result) if result and result.is_failed() else None

    def _follow(self, agent: _Agent, rendezvous: ElasticRendezvous, members: frozenset[str]) -> RunResult | None:
        """Wait for the ranks to end, or return None when they never will, because a node is gone."""
        asked, gone = 0.0, None
        while not (result := agent.result()):
            time.sleep(0.1)
            now = time.monotonic()
            try:
                self._share_directory(rendezvous)
                if rendezvous.handler.is_closed():
                    raise RendezvousClosedError
                regroup = rendezvous.handler.num_nodes_waiting() > 0
                gone = gone or (now if rendezvous.members() != members else None)
            except RendezvousClosedError:
                if rendezvous.read("failure"):
                    raise
                regroup = False  # The others have finished, as these ranks are about to.
            except STORE_ERRORS:
                regroup, gone = True, gone or now + (30 if len(members) > 1 else float("inf"))
            if gone and now > gone + 2:  # The pause is for ranks that have saved, and are on their way out.
                log.warning("A node is gone. Continuing from the last checkpoint.")
                return None
            if regroup and now - asked > 1:  # Again and again, for a rank that was just starting.
                asked = now
                agent.ask_to_save()
        return result

    def _share_directory(self, rendezvous: ElasticRendezvous) -> None:
        """Tells the store where the run is, or learns it there. A node that has had no ranks may be the last one."""
        self.run = self.run or noted_run(self.scratch)
        known = rendezvous.read("directory")
        if self.run and not known:
            rendezvous.board.set("directory", str(self.run.path))
        elif known and not self.run:
            self.run = RunDir(known)

    def _after_failure(
        self, rendezvous: ElasticRendezvous, members: frozenset[str], result: RunResult
    ) -> Outcome | None:
        rank, failure = min(result.failures.items(), key=lambda item: item[1].timestamp)
        # SIGTERM kills only a rank that was asked to save before it could listen.
        if failure.exitcode in (EXIT_BYSTANDER, -signal.SIGTERM):
            circumstances = members, rendezvous.board.add("failures", 0)
            self.losses[circumstances] += 1
            if self.losses[circumstances] < _MOST_LOSSES:
                log.warning("Lost contact with another rank. Continuing from the last checkpoint.")
                return None
            outcome = self._give_up(f"The same nodes lost contact {_MOST_LOSSES} times. {CONNECTION_HINT}")
        else:
            outcome = Outcome(1, message=failure_of(rank, failure.exitcode, self.run, self.console))
            if rendezvous.board.add("failures", 1) <= self.launcher.max_restarts:
                return None
        with suppress(*STORE_ERRORS):
            rendezvous.board.set("failure", outcome.message)
            rendezvous.close()
        return outcome

    def _end(self, agent: _Agent, rendezvous: ElasticRendezvous, members: frozenset[str], outcome: Outcome) -> Outcome:
        if outcome.code == 2 and not self.spec.resume:  # A later round was refused, perhaps on a new node.
            self._record("failed", outcome.message)
        with suppress(*STORE_ERRORS):
            agent.wait_for_peers()
            if outcome.code:
                rendezvous.board.set("failure", outcome.message or f"It ended with exit code {outcome.code}.")
            rendezvous.close(informed=members)
        return outcome

    def _leave(self, agent: _Agent) -> Outcome:
        if agent.is_last_to_leave():
            return self._interrupted()
        log.info(f"This node leaves on {signal.Signals(self.stop.number).name}. The remaining nodes continue the run.")
        return Outcome(128 + self.stop.number)

    def _interrupted(self) -> Outcome:
        if self.run and self._record("interrupted", None):
            log.info(f"Interrupted by {signal.Signals(self.stop.number).name}. To continue:")
            log.info(how_to_resume(self.spec, self.run.path))
        return Outcome(128 + self.stop.number)

    def _give_up(self, message: str) -> Outcome:
        log.error(message)
        if self.run and self._record("failed", message):
            log.info(f"To continue:\n{how_to_resume(self.spec, self.run.path)}")
        return Outcome(1, message=message)

    def _record(self, status: Status, error: str | None) -> bool:
        """Records how the run ended and returns True, unless it has ended already or goes on elsewhere."""
        if self.run and self.run.exists():
            with suppress(ConfigError), locked(self.run.path):
                if self.run.read()["status"] == "running":
                    record_end(self.run, status, error)
                    return True
        return False

"""Steps a second, with the contenders taking turns so that a busy moment costs them all alike."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from benchmarks.alternating import Alternating
from benchmarks.contenders import Result
from benchmarks.workload import Workload
from runner.system.processes import allow_fork

Contender = Callable[[Workload], Result]


def race(work: Workload, entrants: dict[str, Contender], repeats: int, deadline: float | None = None) -> None:
    """Print a table. What has not ended by `deadline`, of `time.monotonic`, is stopped and marked."""
    results = _rounds(work, entrants, repeats, deadline)
    baseline = next(iter(entrants))
    print(f"| | steps/s | range | to {baseline} | {work.score_name.rpartition('/')[2]} |\n|---|---|---|---|---|")
    for name, found in results.items():
        if not (pairs := [(own, base) for own, base in zip(found, results[baseline], strict=True) if own and base]):
            print(f"| {name} | out of time | | | |")
            continue
        rates = sorted(own[0] for own, _ in pairs)
        # Within each round, because a shared machine's speed drifts from one round to the next.
        ratio = statistics.median(own[0] / base[0] for own, base in pairs)
        median, low, high = (_number(rate) for rate in (statistics.median(rates), rates[0], rates[-1]))
        print(f"| {name} | {median} | {low} to {high} | {ratio:.2f} | {pairs[0][0][1]:.3f} |", flush=True)


def race_in_turns(work: Alternating, entrants: dict[str, Contender], repeats: int) -> None:
    """Print a table of each contender's speed as a share of the tuned loop's."""
    print("| | to the tuned loop | range | accuracy |\n|---|---|---|---|")
    for name, found in _rounds(work, entrants, repeats).items():
        shares, scores = zip(*filter(None, found), strict=True)
        print(
            f"| {name} | {statistics.median(shares):.2f} | {min(shares):.2f} to {max(shares):.2f} | {scores[0]:.3f} |"
        )


def _rounds(
    work: Workload, entrants: dict[str, Contender], repeats: int, deadline: float | None = None
) -> dict[str, list[Result | None]]:
    results: dict[str, list[Result | None]] = {name: [] for name in entrants}
    for turn in range(repeats):
        for name in reversed(entrants) if turn % 2 else entrants:
            results[name].append(in_a_process(entrants[name], work, deadline))
    return results


def in_a_process(contender: Contender, work: Workload, deadline: float | None) -> Result | None:
    if deadline and time.monotonic() > deadline:
        return None
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "runner.launch.start", "lightning", "accelerate", "ignite"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_quietly, args=(contender, work, sender))
    process.start()
    sender.close()
    if receiver.poll(deadline and max(deadline - time.monotonic(), 0)):
        process.join()
        if process.exitcode:
            raise RuntimeError(f"{contender.__name__} failed.")
        return receiver.recv()
    process.kill()
    process.join()
    return None


def _quietly(contender: Contender, work: Workload, answer: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    allow_fork()
    torch.set_num_threads(1)
    answer.send(contender(work))


def _number(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"

"""Steps a second, with the contenders taking turns so that a busy moment costs them all alike."""

import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks import contenders
from benchmarks.workload import Workload
from runner.processes import allow_fork

Contender = Callable[[Workload], contenders.Result]
_PEERS = {"Lightning": contenders.lightning, "Accelerate": contenders.accelerate, "Ignite": contenders.ignite}
_OURS = {"tuned loop": contenders.tuned, "runner": contenders.runner}


def mlp(repeats: int) -> None:
    others = {"runner, compiled": contenders.runner_compiled, "tutorial loop": contenders.tutorial, **_PEERS}
    _race(Workload("mlp", steps=3000, warm_up=200), _OURS | others, repeats)


def cnn(repeats: int) -> None:
    _race(Workload("cnn", steps=220, warm_up=20), _OURS | {"tutorial loop": contenders.tutorial, **_PEERS}, repeats)


def ddp(repeats: int) -> None:
    _race(Workload("cnn", steps=420, warm_up=20, ranks=2), _OURS | {"tuned loop": contenders.tuned_ddp}, repeats)


def slices(repeats: int) -> None:
    entrants = {"DDP with accumulate=2": contenders.runner_accumulating, "slices=4": contenders.runner_sliced}
    _race(Workload("cnn", steps=220, warm_up=20, ranks=2), entrants, repeats)


def _race(work: Workload, entrants: dict[str, Contender], repeats: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "runner.launch.start", "lightning", "accelerate", "ignite"])
    results: dict[str, list[contenders.Result]] = {name: [] for name in entrants}
    for turn in range(repeats):
        for name in reversed(entrants) if turn % 2 else entrants:
            with ProcessPoolExecutor(1, context) as fresh:
                results[name].append(fresh.submit(_quietly, entrants[name], work).result())
    baseline = next(iter(entrants))
    print(f"| | steps/s | range | to {baseline} | accuracy |\n|---|---|---|---|---|")
    for name, found in results.items():
        rates = sorted(rate for rate, _ in found)
        # Within each round, because a shared machine's speed drifts from one round to the next.
        ratio = statistics.median(own[0] / base[0] for own, base in zip(found, results[baseline], strict=True))
        spread = f"{rates[0]:,.0f} to {rates[-1]:,.0f}"
        print(f"| {name} | {statistics.median(rates):,.0f} | {spread} | {ratio:.2f} | {found[0][1]:.3f} |")


def _quietly(contender: Contender, work: Workload) -> contenders.Result:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    allow_fork()
    torch.set_num_threads(1)
    return contender(work)

"""Dividing this machine among the jobs that run at once."""

import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from runner.config.spec import RunSpec
from runner.system.processes import cores, start_method

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Slot:
    cores: int
    gpus: list[str] | None = None  # None: the job uses none

    def threads(self, job: RunSpec) -> int:
        ranks = job.settings.launcher.nproc
        return max(1, self.cores // (ranks if isinstance(ranks, int) else len(self.gpus or "1")))


def machine_slots(jobs: list[RunSpec], parallel: int | str) -> list[Slot]:
    import torch

    from runner.system.cuda import may_be_chosen

    gpus = _visible_gpus() if any(may_be_chosen(job.settings.trainer.device) for job in jobs) else []
    counts = [job.settings.launcher.nproc for job in jobs]
    ranks = max((count for count in counts if isinstance(count, int)), default=1)
    return divide(min(cores(), torch.get_num_threads()), gpus, ranks, parallel)


def _visible_gpus() -> list[str]:
    """The GPUs' names. A child process counts them, since CUDA cannot be used in a fork once it has started here."""
    from runner.system.cuda import gpu_count, visible_gpus

    if start_method() != "fork":
        return visible_gpus(gpu_count())
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return visible_gpus(child.submit(gpu_count).result())


def divide(cores: int, gpus: list[str], ranks: int, parallel: int | str) -> list[Slot]:
    """A slot for each job that runs at once. `ranks` is the most ranks that any one job has."""
    count = parallel if isinstance(parallel, int) else max(1, len(gpus) // ranks)
    each = max(ranks, len(gpus) // count)
    if gpus and count * each > len(gpus):
        log.warning(f"sweep.parallel: up to {-(-count * each // len(gpus))} jobs share each GPU and its memory.")
    return [
        Slot(max(1, cores // count), [gpus[(slot * each + i) % len(gpus)] for i in range(each)] if gpus else None)
        for slot in range(count)
    ]

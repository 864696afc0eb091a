"""Dividing this machine among the jobs that run at once."""

import logging
import os
from dataclasses import dataclass

from runner.config.spec import RunSpec
from runner.processes import cores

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

    from runner.hardware import gpu_count

    gpus = []
    if any(job.settings.trainer.device in ("auto", "cuda") for job in jobs):
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = (listed.split(",") if listed else list(map(str, range(gpu_count()))))[: gpu_count()]
    counts = [job.settings.launcher.nproc for job in jobs]
    ranks = max((count for count in counts if isinstance(count, int)), default=1)
    return divide(min(cores(), torch.get_num_threads()), gpus, ranks, parallel)


def divide(cores: int, gpus: list[str], ranks: int, parallel: int | str) -> list[Slot]:
    """`ranks` is the most that one job needs."""
    count = parallel if isinstance(parallel, int) else max(1, len(gpus) // ranks)
    each = max(ranks, len(gpus) // count)
    if gpus and count * each > len(gpus):
        log.warning(f"sweep.parallel: {count} jobs of {each} GPUs must share the {len(gpus)} here.")
    return [
        Slot(max(1, cores // count), [gpus[(slot * each + i) % len(gpus)] for i in range(each)] if gpus else None)
        for slot in range(count)
    ]

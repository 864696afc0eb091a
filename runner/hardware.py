"""Choosing devices, ranks and threads, and refusing what this machine cannot do."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runner.config.settings import Settings
from runner.distributed import Group
from runner.errors import ConfigError
from runner.processes import cores

log = logging.getLogger(__name__)


def gpu_count() -> int:
    # This asks NVML, but CUDA itself on MIG devices or when NVML fails. No later fork can then use a GPU.
    return torch.cuda.device_count()


def device_type(settings: Settings) -> str:
    wanted = settings.trainer.device
    present = {"cuda": gpu_count() > 0, "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        several = settings.launcher.nproc not in ("auto", 1) or "WORLD_SIZE" in os.environ
        return next(kind for kind, here in present.items() if here and not (kind == "mps" and several))
    if not present[wanted]:
        raise ConfigError(f"trainer.device: torch sees no {wanted} device here. Use trainer.device=auto.")
    return wanted


def check_cuda(needed: int) -> None:
    """NVML counts GPUs that CUDA cannot use, as under a driver that is too old for this torch."""
    with _explaining_cuda():
        torch.cuda.init()
        if (usable := torch.cuda.device_count()) < needed:  # From now on it is CUDA's own count.
            raise RuntimeError(f"{needed} are needed, and it finds {usable}.")


def open_device(kind: str, index: int) -> torch.device:
    """A GPU becomes the process's current one."""
    if kind != "cuda":
        return torch.device(kind)
    check_cuda(index + 1)
    with _explaining_cuda():
        torch.cuda.set_device(index)
    return torch.device(kind, index)


@contextmanager
def _explaining_cuda() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"trainer.device: this machine shows a GPU that CUDA cannot use: {reason}\n"
            "Mend the driver, name the usable GPUs in CUDA_VISIBLE_DEVICES, or set trainer.device=cpu."
        ) from error


def ranks_per_node(settings: Settings) -> int:
    nproc = settings.launcher.nproc
    return nproc if isinstance(nproc, int) else gpu_count() if device_type(settings) == "cuda" else 1


def check_ranks(settings: Settings, per_node: int, total: int) -> None:
    trainer, kind = settings.trainer, device_type(settings)
    available = {"cuda": gpu_count(), "mps": 1}.get(kind, per_node)
    if per_node > available:
        raise ConfigError(
            f"launcher.nproc: {per_node} ranks need {per_node} GPUs, and this machine shows {available}.\n"
            "Lower it, widen CUDA_VISIBLE_DEVICES, or set trainer.device=cpu."
        )
    lower = "launcher.nproc" + (" or launcher.nnodes" if total > per_node else "")
    if trainer.slices and total > trainer.slices:
        raise ConfigError(
            f"trainer.slices: {total} ranks cannot share {trainer.slices} slices. Lower {lower}, or raise it, "
            "which changes the result."
        )
    if trainer.slices and trainer.slices > settings.loader.batch_size:
        raise ConfigError(
            f"trainer.slices: a batch of {settings.loader.batch_size} samples cannot be cut into {trainer.slices}. "
            "Lower it, or raise loader.batch_size."
        )
    if total * trainer.accumulate > settings.loader.batch_size:
        raise ConfigError(
            f"loader.batch_size: the global batch of {settings.loader.batch_size} samples cannot be split over "
            f"{total} ranks with trainer.accumulate={trainer.accumulate}.\n"
            f"Raise it to {total * trainer.accumulate} or more, or lower {lower} or trainer.accumulate."
        )
    if trainer.sync_batch_norm and total > 1 and kind != "cuda":
        raise ConfigError("trainer.sync_batch_norm needs GPUs: torch has none for the CPU. Set it to false.")
    if trainer.parallel == "fsdp" and trainer.channels_last is True:
        raise ConfigError("trainer.channels_last: FSDP shards only contiguous weights. Set it to auto or false.")


def choose_threads(settings: Settings, group: Group, fixed: int | None) -> int:
    if isinstance(settings.trainer.threads, int):
        return settings.trainer.threads
    if settings.trainer.slices:  # Not by what torchrun has set for each rank.
        return fixed or max(1, cores() // settings.trainer.slices)
    return fixed or max(1, min(torch.get_num_threads(), cores() // group.ranks_on_host))


@contextmanager
def configured(threads: int, deterministic: bool, benchmark: bool | str = True) -> Iterator[None]:
    """Set torch's global switches for one run. A `benchmark` of "auto" is off until training has seen its data."""
    before = torch.get_num_threads(), torch.backends.cudnn.benchmark
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = benchmark is True and not deterministic
    switch = deterministic and not torch.are_deterministic_algorithms_enabled()
    if switch:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        torch.backends.cudnn.benchmark = before[1]
        if switch:
            torch.use_deterministic_algorithms(False)


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)

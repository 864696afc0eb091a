"""Choosing devices, ranks and threads, and refusing what this machine cannot do."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from runner.config.settings import Settings, TrainerSettings
from runner.errors import ConfigError
from runner.parallel.group import Group
from runner.system import cuda
from runner.system.devices import accelerator, backend
from runner.system.processes import cores


def gpu_count() -> int:
    found = accelerator()
    return found.count() if found else 0


def device_type(settings: Settings) -> str:
    wanted, found = settings.trainer.device, accelerator()
    if wanted == "auto":
        several = settings.launcher.nproc not in ("auto", 1) or "WORLD_SIZE" in os.environ
        return found.kind if found and not (found.kind == "mps" and several) else "cpu"
    if wanted != "cpu" and not (found and found.kind == wanted):
        here = f"{found.kind} and cpu" if found else "cpu"
        raise ConfigError(f"trainer.device: torch sees no {wanted} device here, only {here}. Use trainer.device=auto.")
    return wanted


def open_device(kind: str, index: int) -> torch.device:
    """An accelerator becomes the process's current one."""
    return backend(kind).open(index)


def ranks_per_node(settings: Settings) -> int:
    nproc = settings.launcher.nproc
    return nproc if isinstance(nproc, int) else backend(device_type(settings)).count()


def check_ranks(settings: Settings, per_node: int, total: int) -> None:
    trainer, kind = settings.trainer, device_type(settings)
    available = per_node if kind == "cpu" else gpu_count()
    if per_node > available:
        raise ConfigError(
            f"launcher.nproc: {per_node} ranks need {per_node} GPUs, and this machine shows {available}.\n"
            "Lower it, make more GPUs visible, or set trainer.device=cpu."
        )
    lower = "launcher.nproc" + (" or launcher.nnodes" if total > per_node else "")
    if trainer.slices and total > trainer.slices:
        raise ConfigError(
            f"trainer.slices: {total} ranks cannot share {trainer.slices} slices. Lower {lower}, or raise "
            "trainer.slices, which changes the result."
        )
    batch_size, key = min(settings.loader.sizes.values()), settings.loader.size_key
    if trainer.slices and trainer.slices > batch_size:
        raise ConfigError(
            f"trainer.slices: a batch of {batch_size} samples cannot be cut into {trainer.slices}. "
            f"Lower it, or raise {key}."
        )
    if total * trainer.passes > batch_size:
        raise ConfigError(
            f"{key}: the global batch of {batch_size} samples cannot be split over "
            f"{total} ranks with trainer.accumulate={trainer.accumulate}.\n"
            f"Raise it to {total * trainer.passes} or more, or lower {lower} or trainer.accumulate."
        )
    if trainer.sync_batch_norm and total > 1 and kind == "cpu":
        raise ConfigError(
            "trainer.sync_batch_norm needs GPUs: torch has no synchronised batch norm for the CPU. Set it to false."
        )
    if trainer.parallel == "fsdp" and trainer.channels_last is True:
        raise ConfigError("trainer.channels_last: FSDP shards only contiguous weights. Set it to auto or false.")


def choose_threads(settings: Settings, group: Group, fixed: int | None) -> int:
    if isinstance(settings.trainer.threads, int):
        return settings.trainer.threads
    if settings.trainer.slices:  # Not by what torchrun has set for each rank.
        return fixed or max(1, cores() // settings.trainer.slices)
    return fixed or max(1, min(torch.get_num_threads(), cores() // group.ranks_on_host))


@contextmanager
def configured(threads: int, deterministic: bool, benchmark: bool | str = True, tf32: bool = False) -> Iterator[None]:
    """Set torch's global switches for one run. A `benchmark` of "auto" is off until training has seen its data."""
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        undo.enter_context(cuda.switches(deterministic, benchmark is True))
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        if tf32:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")
        yield


def configured_for(trainer: TrainerSettings, threads: int) -> AbstractContextManager[None]:
    return configured(threads, trainer.deterministic, trainer.cudnn_benchmark, trainer.precision == "tf32")


def device_name(device: torch.device) -> str:
    name = backend(device.type).product_name(device)
    return f"{device} ({name})" if name else str(device)

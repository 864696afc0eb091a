"""All that is particular to CUDA: its start, its switches, its graphs and the choice of visible GPUs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runner.errors import ConfigError, first_line
from runner.system.backend import Backend

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class Cuda(Backend):
    """`count` asks NVML, but CUDA itself on MIG devices or when NVML fails. No later fork can then use a GPU."""

    has_graphs = tunes_convolutions = likes_channels_last = True

    def check(self, needed: int) -> None:
        """NVML counts GPUs that CUDA cannot use, as under a driver that is too old for this torch."""
        with _explained():
            torch.cuda.init()
            if (usable := torch.cuda.device_count()) < needed:  # From now on it is CUDA's own count.
                raise RuntimeError(f"{needed} are needed, and it finds {usable}.")

    def open(self, index: int) -> torch.device:
        self.check(index + 1)
        with _explained():
            return super().open(index)

    def has_tf32(self, device: torch.device) -> bool:
        return torch.cuda.is_tf32_supported()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise ConfigError(
            f"trainer.device: this machine shows a GPU that CUDA cannot use: {first_line(error)}\n"
            f"Fix the driver, name the usable GPUs in {_VISIBLE}, or set trainer.device=cpu."
        ) from error


@contextmanager
def switches(deterministic: bool, benchmark: bool) -> Iterator[None]:
    """cuBLAS's and cuDNN's, for one run."""
    before = torch.backends.cudnn.benchmark
    tune_convolutions(benchmark and not deterministic)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    try:
        yield
    finally:
        tune_convolutions(before)


def tune_convolutions(on: bool) -> None:
    torch.backends.cudnn.benchmark = on


def graph_options(on: bool) -> dict[str, bool]:
    """For `torch.compile`."""
    return {"triton.cudagraphs": on}


def may_be_chosen(device: str) -> bool:
    """Whether that value of `trainer.device` takes CUDA's GPUs where there are any."""
    return device in ("auto", "cuda")


def gpu_count() -> int:
    return torch.cuda.device_count()


def visible_gpus(count: int) -> list[str]:
    """The names that `show_only` takes, where `gpu_count` has given `count`."""
    listed = os.environ.get(_VISIBLE)
    if count and listed and listed.startswith("MIG-"):  # CUDA shows one process only some of them.
        return listed.split(",")
    return (listed.split(",") if listed else list(map(str, range(count))))[:count]


def show_only(gpus: list[str]) -> None:
    """Hide the other GPUs from this process, which must not have used CUDA yet."""
    os.environ[_VISIBLE] = ",".join(gpus)

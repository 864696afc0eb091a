"""What runner asks of a kind of device beyond its tensors. A back end that lacks a feature goes without it."""

from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist


class Backend:
    """The CPU, or any accelerator that torch reports."""

    has_graphs = False  # that replay a step's kernels with one launch
    tunes_convolutions = False  # for each shape of input
    likes_channels_last = False  # in half precision

    def __init__(self, kind: str) -> None:
        self.kind, self.module = kind, torch.get_device_module(kind)
        self.is_cpu = kind == "cpu"
        # Streams come with pinned memory, and with copies that the host need not wait for.
        self.has_streams = not self.is_cpu and hasattr(self.module, "Stream")
        self.has_fused_optimizers = kind in ("cpu", "cuda", "xpu")
        self.has_float64 = kind != "mps"

    def count(self) -> int:
        return 1 if self.is_cpu else torch.accelerator.device_count()

    def check(self, needed: int) -> None:
        """Refuse devices that are counted but cannot be used."""

    def open(self, index: int) -> torch.device:
        """The device with that number, which becomes the process's current one."""
        if self.is_cpu:
            return torch.device("cpu")
        if hasattr(self.module, "set_device"):
            self.module.set_device(index)
        return torch.device(self.kind, index)

    def product_name(self, device: torch.device) -> str | None:
        return self.module.get_device_name(device) if hasattr(self.module, "get_device_name") else None

    def has_tf32(self, device: torch.device) -> bool:
        return False

    @property
    def collectives(self) -> str:
        """For `init_process_group`. Gloo carries the small messages between hosts, which must not wait for a device."""
        own = dist.Backend.default_device_backend_map.get(self.kind, "gloo")
        return "gloo" if own == "gloo" else f"cpu:gloo,{self.kind}:{own}"

    def seed(self, device: torch.device, key: int) -> None:
        if generators := getattr(self.module, "default_generators", None):
            generators[device.index or 0].manual_seed(key)
        elif seed := getattr(self.module, "manual_seed", None) or getattr(self.module, "manual_seed_all", None):
            seed(key)

    def peak_memory(self, device: torch.device) -> int | None:
        """The most bytes that tensors have taken at once."""
        return self._figure("max_memory_allocated", lambda ask: ask(device))

    def total_memory(self, device: torch.device) -> int | None:
        return self._figure("get_device_properties", lambda ask: ask(device).total_memory)

    def release_cached_memory(self) -> None:
        if hasattr(self.module, "empty_cache"):
            self.module.empty_cache()

    def _figure(self, function: str, read: Callable[[Callable], int]) -> int | None:
        with suppress(AttributeError, NotImplementedError):
            return read(getattr(self.module, function))
        return None

"""Mixed precision: `trainer.precision=bf16` and `fp16`."""

from contextlib import AbstractContextManager, nullcontext

import torch

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    return torch.autocast(device.type, HALF[precision]) if precision in HALF else nullcontext()


def new_scaler(device: torch.device, precision: str) -> torch.amp.GradScaler | None:
    return torch.amp.GradScaler(device.type) if precision == "fp16" else None


def rounding_of(precision: str) -> float:
    """By what share two ways to compute one loss may differ."""
    return 3e-2 if precision in (*HALF, "tf32") else 1e-3

"""Moving between whole tensors and the shards that FSDP keeps on each rank."""

from typing import Any

import torch


def is_sharded(value: Any) -> bool:
    return hasattr(value, "full_tensor")


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """The whole of a tensor. For a sharded one, every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def placed_like(value: Any, model_tensor: Any) -> Any:
    """A stored tensor with the device, strides and sharding of its counterpart; anything else as it is."""
    if not (torch.is_tensor(value) and torch.is_tensor(model_tensor) and value.shape == model_tensor.shape):
        return value
    if is_sharded(model_tensor):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = model_tensor.device_mesh, model_tensor.placements  # type: ignore[attr-defined]
        return distribute_tensor(value.to(model_tensor.device), mesh, placements, src_data_rank=None)
    # Fused optimizers walk a parameter and its state as flat memory, so their strides must agree.
    return torch.empty_like(model_tensor, dtype=value.dtype, requires_grad=False).copy_(value)

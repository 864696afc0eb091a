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


def own_rows(tensor: Any) -> slice | None:
    """This rank's part of a sharded tensor. None unless it is cut by rows, as FSDP cuts."""
    from torch.distributed.tensor import Shard

    if tuple(tensor.placements) != (Shard(0),):
        return None
    mesh = tensor.device_mesh
    each = -(-tensor.shape[0] // mesh.size())
    return slice(each * mesh.get_local_rank(), each * (mesh.get_local_rank() + 1))


def placed_like(value: Any, model_tensor: Any) -> Any:
    """A stored tensor with the device, strides and sharding of its counterpart; anything else as it is."""
    if not (torch.is_tensor(value) and torch.is_tensor(model_tensor) and value.shape == model_tensor.shape):
        return value
    if is_sharded(model_tensor):
        from torch.distributed.tensor import DTensor, distribute_tensor

        mesh, placements = model_tensor.device_mesh, model_tensor.placements  # type: ignore[attr-defined]
        if (rows := own_rows(model_tensor)) is not None:  # Of a tensor that is still in its file, only these are read.
            own = value[rows].detach().to(model_tensor.device, copy=True, memory_format=torch.contiguous_format)
            return DTensor.from_local(own, mesh, placements, shape=model_tensor.shape, stride=model_tensor.stride())
        return distribute_tensor(value.to(model_tensor.device), mesh, placements, src_data_rank=None)
    # Fused optimizers walk a parameter and its state as flat memory, so their strides must agree.
    return torch.empty_like(model_tensor, dtype=value.dtype, requires_grad=False).copy_(value)

"""The private names of torch that several folders need. tests/system shows whether they still work."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

try:  # These also know the containers that libraries have registered, such as the outputs of transformers.
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map_only as tree_map_only
except ImportError:

    def tree_map_only(kind: type, change: Callable[[Any], object], tree: Any) -> Any:  # type: ignore[no-redef]
        if isinstance(tree, dict):
            return {key: tree_map_only(kind, change, entry) for key, entry in tree.items()}
        if isinstance(tree, list | tuple):
            return getattr(tree, "_make", type(tree))([tree_map_only(kind, change, entry) for entry in tree])
        return change(tree) if isinstance(tree, kind) else tree

    def tree_leaves(tree: Any) -> list[Any]:  # type: ignore[misc]
        leaves: list[Any] = []
        tree_map_only(object, leaves.append, tree)
        return leaves


def is_batch_norm(layer: nn.Module) -> bool:
    public = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return isinstance(layer, getattr(nn.modules.batchnorm, "_BatchNorm", public))


def write_count(tensor: Tensor) -> int:
    """A number that grows whenever the tensor is changed in place."""
    return tensor._version


def forward_hooks(layer: nn.Module) -> list[Callable[..., object]]:
    return [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]


def buffer_slots(layer: nn.Module) -> tuple[dict[str, Tensor | None], dict[str, Tensor | None]]:
    """A layer's own buffers, with those that are None: the ones in its `state_dict`, and the others."""
    buffers, temporary = dict(layer._buffers.items()), layer._non_persistent_buffers_set
    return {k: v for k, v in buffers.items() if k not in temporary}, {k: buffers[k] for k in buffers if k in temporary}


def dispatch_modes_off() -> AbstractContextManager[object]:
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()

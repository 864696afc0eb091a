"""A tensor that looks like any other on the host, and has values only while an operation needs them.

The meta device would not do. It draws nothing, so the generator would not advance, and `trunc_normal_` looks at what
it has drawn to decide whether to draw again. So each operation runs, is recorded, and its result is let go.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from runner.system.internals import dispatch_modes_off, tree_leaves, tree_map_only
from runner.tensors.deferred.history import Draw, Layout, Operand, Operation, Version, replay

aten = torch.ops.aten
LARGE = 2**14  # elements; the record of a draw takes 5 kB, so smaller tensors stay as they are
_RECENT = 4  # storages that are kept, because one operation's result is usually the next one's argument
_OVERWRITING = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_)
_recent: dict[Version, UntypedStorage] = {}
is_deferring = ContextVar("is_deferring", default=False)


@dataclass(eq=False)
class Memory:
    """Stands for a storage, which views share."""

    version: Version
    kept: UntypedStorage | None = None  # the real storage, if its values cannot be recomputed

    def storage(self) -> UntypedStorage:
        if self.kept is not None:
            return self.kept
        found = _recent.pop(self.version) if self.version in _recent else replay(self.version)
        _remember(self.version, found)
        return found

    def keep(self) -> None:
        self.kept = self.storage()
        _recent.pop(self.version, None)


class Deferred(Tensor):
    @staticmethod
    def __new__(cls, memory: Memory, layout: Layout) -> "Deferred":
        tensor = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride, layout.offset, dtype=layout.dtype, device=torch.device("cpu")
        )
        vars(tensor.untyped_storage())["memory"] = memory  # There it follows an assignment to `.data`.
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(function, args, kwargs or {}, building=False)

    @property
    def memory(self) -> Memory:
        storage = self.untyped_storage()
        # Without one, its `.data` has been set to an ordinary tensor.
        return vars(storage).get("memory") or Memory(Version(storage.nbytes()), storage)

    def computed(self, keep: bool = False) -> Tensor:
        """An ordinary tensor with these values. With `keep`, the two share their storage from now on."""
        with dispatch_modes_off():
            if keep:
                self.memory.keep()
            return Layout.of(self).over(self.memory.storage())

    def numpy(self, *, force: bool = False) -> np.ndarray:
        with dispatch_modes_off():
            array = self.computed(keep=is_deferring.get()).numpy(force=force)
        if is_deferred(self):
            array.flags.writeable = False  # A write through it would not be recorded.
        return array

    def tolist(self) -> Any:
        with dispatch_modes_off():
            return self.computed().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(twin, self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({tuple(self.shape)}, {self.dtype})"


def is_deferred(tensor: object) -> bool:
    """Whether the tensor has only its history, and so takes no memory."""
    return isinstance(tensor, Deferred) and tensor.memory.kept is None


def deferred(read: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The tensor that `read` gives, which is called whenever its values are needed."""
    with dispatch_modes_off():
        if math.prod(shape) < LARGE or dtype in (torch.qint8, torch.quint8, torch.qint32):
            return read().clone()
        like = torch.empty(shape, dtype=dtype, device="meta")
    # A copy, as what is read may lie anywhere in a mapped file.
    operation = Operation(lambda: read().clone(memory_format=torch.contiguous_format))
    operation.made[0] = Version(like.nbytes, operation)
    return Deferred(Memory(operation.made[0]), Layout.of(like))


@contextmanager
def deferring() -> Iterator[None]:
    """Every large tensor that is made in this block is deferred."""
    token = is_deferring.set(True)
    try:
        with _Assignments(), _Recording():
            yield
    finally:
        is_deferring.reset(token)
        release()


def release() -> None:
    _recent.clear()


class _Recording(TorchDispatchMode):
    def __torch_dispatch__(self, function: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(function, args, kwargs or {}, building=True)


class _Assignments(TorchFunctionMode):
    """`ordinary.data = deferred` is no operation that is dispatched, and would leave a tensor without values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_assignment = function == Tensor.data.__set__  # type: ignore[attr-defined]
        if is_assignment and isinstance(args[1], Deferred) and not isinstance(args[0], Deferred):
            args = (args[0], args[1].computed(keep=True))
        return function(*args, **(kwargs or {}))


def _remember(version: Version, storage: UntypedStorage) -> None:
    _recent[version] = storage
    while len(_recent) > _RECENT:
        del _recent[next(iter(_recent))]


def _dispatch(function: OpOverload, args: Any, kwargs: Any, building: bool) -> Any:
    if function is aten._has_compatible_shallow_copy_type.default:
        return function(*tree_map_only(Deferred, lambda t: torch.empty(0, dtype=t.dtype), args))
    if function.is_view or torch.Tag.inplace_view in function.tags:
        if isinstance(args[0], Deferred):
            return _view(function, args, kwargs)
        return function(*tree_map_only(Deferred, lambda t: t.computed(keep=True), args), **kwargs)
    names = (argument.name for argument in function._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    written = tree_leaves([given.get(a.name) for a in function._schema.arguments if a.is_write])
    written = [tensor for tensor in written if isinstance(tensor, Tensor)]
    ordinary = [t for t in tree_leaves(given) if isinstance(t, Tensor) and not is_deferred(t)]
    # Outside a constructor, what comes of ordinary tensors is an activation.
    can_record = all(map(is_deferred, written)) and (building or bool(written) or not ordinary)
    if can_record and all(t.is_meta or (_is_plain(t) and t.numel() < LARGE) for t in ordinary):
        return _record(function, args, kwargs, written)
    for tensor in filter(is_deferred, written):
        tensor.memory.keep()
    return _run(function, args, kwargs, written)


def _view(function: OpOverload, args: Any, kwargs: Any) -> Any:
    tensor, memory = args[0], args[0].memory
    if function.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_, aten._conj, aten._neg_view):
        raise NotImplementedError(f"{function} cannot be replayed")
    twin = Layout.of(tensor).over(UntypedStorage(memory.version.size, device="meta"))
    views = tree_map_only(Tensor, lambda view: Deferred(memory, Layout.of(view)), function(twin, *args[1:], **kwargs))
    if function.is_view:
        return views
    tensor.data = views  # As with `t_`, which changes the layout in place.
    return tensor


def _run(function: OpOverload, args: Any, kwargs: Any, written: list[Any]) -> Any:
    memories = {t.memory for t in tree_leaves((args, kwargs)) if is_deferred(t)}
    storages = {memory: memory.storage() for memory in memories}
    ordinary: dict[int, Tensor] = {}

    def values(tensor: Deferred) -> Tensor:
        storage = storages[tensor.memory] if tensor.memory in storages else tensor.memory.storage()
        return ordinary.setdefault(id(tensor), Layout.of(tensor).over(storage))

    result = function(*tree_map_only(Deferred, values, args), **tree_map_only(Deferred, values, kwargs))
    changed = {id(ordinary[id(tensor)]): tensor for tensor in written if isinstance(tensor, Deferred)}
    if any(Layout.of(tensor) != Layout.of(ordinary[id(tensor)]) for tensor in changed.values()):
        raise NotImplementedError(f"{function} resizes its argument, which cannot be replayed")
    for memory in {tensor.memory for tensor in changed.values()} & memories:
        _remember(memory.version, storages[memory])
    owners = {id(storage): memory for memory, storage in storages.items()}

    def returned(tensor: Tensor) -> Tensor:
        if id(tensor) in changed:
            return changed[id(tensor)]
        # Some, such as `_unsafe_view`, give a view without saying so.
        owner = owners.get(id(tensor.untyped_storage())) if _is_plain(tensor) else None
        return Deferred(owner, Layout.of(tensor)) if owner else tensor

    return tree_map_only(Tensor, returned, result)


def _record(function: OpOverload, args: Any, kwargs: Any, written: list[Any]) -> Any:
    leaves, draw = tree_leaves((args, kwargs)), None
    if torch.Tag.nondeterministic_seeded in function.tags:
        generator = next((leaf for leaf in leaves if isinstance(leaf, torch.Generator)), torch.default_generator)
        draw = Draw(generator, generator.get_state())
    overwrites = function.overloadpacket in _OVERWRITING and _fills_its_storage(args[0])
    if overwrites and not any(is_deferred(leaf) and leaf.memory is args[0].memory for leaf in leaves[1:]):
        _recent.pop(args[0].memory.version, None)
        args[0].memory.version = Version(args[0].memory.version.size)  # What it held need not be made again.
    if function is aten.copy_.default and args[0].shape == args[1].shape:
        _recent.pop(args[0].memory.version, None)
        result = args[0]  # This cannot fail, so loading weights reads none of them yet.
    else:
        result = _run(function, args, kwargs, written)
    shared = [leaf.untyped_storage() for leaf in leaves if isinstance(leaf, Tensor)]
    new = {
        place: tensor
        for place, tensor in enumerate(tree_leaves(result))
        if type(tensor) is Tensor and _is_plain(tensor) and tensor.numel() >= LARGE
        if not any(tensor.untyped_storage() is storage for storage in shared)
    }
    if not (new or written):
        return result
    operation = Operation(function, tree_map_only(Tensor, _operand, (args, kwargs)), draw)
    for memory in {tensor.memory for tensor in written}:
        before, memory.version = memory.version, Version(memory.version.size, operation)
        operation.written[before] = memory.version
        if before in _recent:
            _recent[memory.version] = _recent.pop(before)
    replacements = {}
    for place, tensor in new.items():
        version = operation.made[place] = Version(tensor.untyped_storage().nbytes(), operation)
        _remember(version, tensor.untyped_storage())
        replacements[id(tensor)] = Deferred(Memory(version), Layout.of(tensor))
    return tree_map_only(Tensor, lambda tensor: replacements.get(id(tensor), tensor), result)


def _operand(tensor: Any) -> Operand | Tensor:
    if is_deferred(tensor):
        return Operand(tensor.memory.version, Layout.of(tensor))
    # A copy, as it may yet change; with the same strides, which decide those of the result.
    tensor = tensor.computed() if isinstance(tensor, Deferred) else tensor.detach()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span if tensor.numel() else 0,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _fills_its_storage(tensor: Deferred) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.memory.version.size


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special

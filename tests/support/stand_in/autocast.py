"""Autocast on the stand-in, by CUDA's own lists of operations, which torch ships in a header."""

import re
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

_KEY = "AutocastPrivateUse1"
_HEADER = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
_libraries = []  # A library's kernels last as long as it does.


def install():
    others, listed = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([others, listed])
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    policies = {"LOWER_PRECISION_FP": _half, "FP32": _single, "FP32_SET_OPT_DTYPE": _single, "PROMOTE": _widest}
    header = _HEADER.read_text().replace("\\\n", "")
    for policy, choose in policies.items():
        (line,) = re.findall(rf"#define AT_FORALL_{policy}\(_\)(.*)", header)
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", line):
            operation = getattr(getattr(torch.ops.aten, name), overload or "default")
            listed.impl(operation, partial(_cast, operation, choose), _KEY)
    listed.impl("binary_cross_entropy", _refuse, _KEY)


def _half(_):
    return torch.get_autocast_dtype("fake")


def _single(_):
    return torch.float32


def _widest(tensors):
    return torch.float32 if any(tensor.dtype == torch.float32 for tensor in tensors) else _half(tensors)


def _is_eligible(value):
    is_float = torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64
    return is_float and value.device.type == "fake"


def _cast(operation, choose, *args, **kwargs):
    dtype = choose(list(filter(_is_eligible, tree_leaves((args, kwargs)))))
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))):
        args, kwargs = tree_map(lambda value: value.to(dtype) if _is_eligible(value) else value, (args, kwargs))
        return operation(*args, **kwargs)


def _refuse(*args, **kwargs):
    raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.")

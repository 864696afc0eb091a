"""The private names of torch that runner relies on, and the public paths that take over without them."""

import re
import runpy
import sys
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from runner.system import internals
from tests.support.runs import ROOT

Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize("gone", [False, True])
def test_nested_values_are_walked_with_or_without_torchs_functions(monkeypatch, gone):
    with monkeypatch.context() as patch:
        if gone:
            patch.setitem(sys.modules, "torch.utils._pytree", None)
        names = runpy.run_path(internals.__file__)
    tree = {"a": [1, "x", (2, None)], "b": Pair(3, 4.0)}
    assert names["tree_leaves"](tree) == [1, "x", 2, None, 3, 4.0]
    changed = names["tree_map_only"](int, lambda number: -number, tree)
    assert changed == {"a": [-1, "x", (-2, None)], "b": (-3, 4.0)} and type(changed["b"]) is Pair


@pytest.mark.parametrize("gone", [False, True])
def test_batch_norm_is_recognised_with_or_without_its_base_class(monkeypatch, gone):
    layers = [nn.BatchNorm2d(2), nn.SyncBatchNorm(2), nn.InstanceNorm2d(2), nn.LayerNorm(2)]
    if gone:
        monkeypatch.delattr(nn.modules.batchnorm, "_BatchNorm")
    assert list(map(internals.is_batch_norm, layers)) == [True, True, False, False]


def test_a_write_through_a_view_is_counted():
    tensor = torch.zeros(2)
    before = internals.write_count(tensor)
    tensor[:1].add_(1)
    assert internals.write_count(tensor) > before


def test_hooks_before_and_after_a_forward_pass_are_listed():
    layer = nn.ReLU()
    layer.register_forward_pre_hook(print)
    layer.register_forward_hook(repr)
    assert internals.forward_hooks(layer) == [print, repr]


def test_a_dispatch_mode_sees_nothing_while_modes_are_off():
    with FlopCounterMode(display=False) as counter, internals.dispatch_modes_off():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


def test_the_product_uses_no_mock_and_inspects_no_running_frame():
    forbidden = re.compile(r"unittest|_getframe|_current_frames|currentframe|inspect\.stack|walk_stack")
    assert [path for path in (ROOT / "runner").rglob("*.py") if forbidden.search(path.read_text())] == []

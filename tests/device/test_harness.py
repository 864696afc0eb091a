"""The tests' processes really have the device."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import stand_in
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import ROOT, TINY, assert_close, record, weights


def test_tensors_on_the_device_do_not_mix_with_the_hosts(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device) + torch.ones(2)


def test_a_default_device_still_applies_to_new_tensors():
    """transformers relies on it, and otherwise leaves a pretrained model's buffers and new head uninitialised."""
    with torch.device("meta"):
        assert torch.tensor([]).is_meta


def test_reading_a_value_counts_as_a_wait(device, waits):
    total = torch.ones(2, device=device).sum()
    assert not waits
    assert total.item() == 2 and waits.total() == 1


def test_a_new_process_has_the_device(device):
    code = "import torch; print(torch.accelerator.current_accelerator().type)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == device


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_multiplies_in_half_precision_and_sums_in_single(device, half):
    ones = torch.ones(2, 2, device=device)
    with torch.autocast(device, half):
        product = ones @ ones
        assert (product.dtype, product.sum().dtype, product.softmax(0).dtype) == (half, torch.float32, torch.float32)
        assert (ones.cpu() @ ones.cpu()).dtype == torch.float32


def test_runner_trains_on_the_shared_file_without_our_additions(device, request):
    if request.config.getoption("--device") != "stand-in":
        pytest.skip("a process has only one accelerator")
    code = "import stand_in; from runner.cli import entry; entry()"
    command = [sys.executable, "-B", "-c", code, *TINY, *PLAIN, "trainer.device=auto", "hydra.run.dir=run"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{stand_in.FILE.parent}"}, check=True)
    assert record("run")["provenance"]["devices"] == ["fake:0"]
    assert_close(weights("run"), plain_loop()[0].state_dict())

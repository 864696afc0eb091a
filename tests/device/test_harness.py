"""The tests' processes really have the device."""

import subprocess
import sys

import pytest
import torch


def test_tensors_on_the_device_do_not_mix_with_the_hosts(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device) + torch.ones(2)


def test_reading_a_value_counts_as_a_wait(device, waits):
    total = torch.ones(2, device=device).sum()
    assert not waits
    assert total.item() == 2 and waits.total() == 1


def test_a_new_process_has_the_device(device):
    code = "import torch; print(torch.accelerator.current_accelerator().type)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == device

"""These tests run on the accelerator that `--device` names. docs/reference/testing.md has the commands."""

import pytest
import torch

from tests.support import stand_in


@pytest.fixture(autouse=True)
def device(request):
    """The value for `trainer.device=`."""
    wanted = request.config.getoption("--device")
    if not wanted:
        pytest.skip("needs --device=stand-in, or a real accelerator such as --device=cuda")
    if wanted == "stand-in":
        if not stand_in.FILE.exists():
            pytest.skip("../shared/device/stand_in.py is absent")
        if marker := request.node.get_closest_marker("hardware"):
            pytest.skip(f"needs a real accelerator: {marker.args[0]}")
    return torch.accelerator.current_accelerator().type


@pytest.fixture
def waits(request, device):
    """A `Counter`, now empty, of the lines in runner at which this process has waited for the device."""
    if request.config.getoption("--device") != "stand-in":
        pytest.skip("only the stand-in counts the host's waits")
    counter = stand_in.load().waits
    counter.clear()
    return counter


@pytest.fixture
def need_devices(request, device, monkeypatch):
    """Call it with the number of ranks. The stand-in then shows so many devices, and a machine with fewer skips."""

    def need(count):
        monkeypatch.setenv(stand_in.COUNT, str(count))
        if request.config.getoption("--device") != "stand-in" and torch.accelerator.device_count() < count:
            pytest.skip(f"needs {count} devices")

    return need

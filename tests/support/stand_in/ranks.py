"""Several devices, and FSDP on them. Gloo already carries the stand-in's tensors, as the host's."""

from types import SimpleNamespace

import torch
from torch.distributed import _functional_collectives, device_mesh

from tests.support.stand_in import count


def install(stand_in):
    def set_device(device):
        stand_in.DEVICE = torch.device("fake", device if isinstance(device, int) else torch.device(device).index)
        # Autograd has a thread only for the first device, so let this one run the backward pass.
        torch.autograd.set_multithreading_enabled(stand_in.DEVICE.index == 0)

    torch.fake.device_count, torch.fake.set_device = count, set_device
    torch.fake.current_device = lambda: stand_in.DEVICE.index
    _lend_streams_to_fsdp()
    _move_by_swapping()
    _resize_on_the_host()
    # The stand-in cannot hold a result that is still on its way, which `DTensor.full_tensor` would give it.
    _functional_collectives._maybe_wrap_tensor = _functional_collectives.wait_tensor


def _lend_streams_to_fsdp():
    """The CPU's, which do nothing. On `torch.fake` itself they would promise pinned memory too."""
    streams = {name: getattr(torch.cpu, name) for name in ("Stream", "Event", "stream", "current_stream")}
    own = {name: getattr(torch.fake, name) for name in dir(torch.fake) if not name.startswith("__")}
    handle, others = SimpleNamespace(**own, **streams), device_mesh._get_device_handle
    device_mesh._get_device_handle = lambda device_type="cuda": handle if device_type == "fake" else others(device_type)


def _move_by_swapping():
    """FSDP moves a block by assigning to each tensor's `.data`, which cannot turn a host's tensor into a stand-in's."""
    from torch.distributed.fsdp._fully_shard import _fsdp_init  # only now, since it keeps `_get_device_handle`

    move = _fsdp_init._move_states_to_device

    def swap_and_move(parameters, buffers, device):
        for tensor in (*parameters, *buffers):
            if tensor.is_cpu and device.type == "fake":
                moved = tensor.detach().to(device)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                torch.utils.swap_tensors(
                    tensor, torch.nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
                )
        move(parameters, buffers, device)

    _fsdp_init._move_states_to_device = swap_and_move


def _resize_on_the_host():
    """FSDP frees a block's gathered weights by resizing their storage."""
    for name in ("size", "resize_"):
        method = getattr(torch.UntypedStorage, name)
        setattr(
            torch.UntypedStorage, name, lambda self, *args, method=method: method(vars(self).get("host", self), *args)
        )

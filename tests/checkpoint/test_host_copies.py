import torch

from runner.checkpoint.host_copies import HostCopies
from runner.tensors.copies import snapshot


def test_a_second_save_fills_the_same_memory_and_follows_a_state_that_has_changed_its_form():
    copies, state = (
        HostCopies(),
        {"a": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last), "b": torch.rand(3)},
    )
    first = snapshot(state, "model", copies)
    copies.finish()
    state["a"].add_(1)
    assert not torch.equal(first["a"], state["a"])
    state |= {"b": torch.arange(4), "c": [torch.rand(2), torch.rand(2)]}
    second = snapshot(state, "model", copies)
    copies.finish()
    torch.testing.assert_close(second, state, atol=0, rtol=0, check_stride=True)
    assert second["a"].data_ptr() == first["a"].data_ptr() != state["a"].data_ptr()

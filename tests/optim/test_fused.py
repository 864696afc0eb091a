import pytest
import torch
from torch.optim import optimizer as torch_optimizer

from runner.engine.objective import Update


def trained(kind, options, make_step):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(20, generator=generator).requires_grad_()
    step = make_step(kind([weight], lr=0.05, weight_decay=0.1, fused=True, **options), weight)
    for _ in range(5):
        weight.grad = torch.randn(20, generator=generator)
        step()
    return weight.detach()


@pytest.mark.parametrize("names_are_gone", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adam, {}), (torch.optim.AdamW, {})]
)
def test_an_update_has_the_bits_of_optimizer_step_with_or_without_torchs_private_names(
    kind, options, names_are_gone, monkeypatch
):
    def own_step(optimizer, weight):
        with monkeypatch.context() as patch:
            if names_are_gone:
                patch.delattr(torch_optimizer, "_global_optimizer_pre_hooks")
            update = Update(optimizer, [weight])
        assert update.is_direct != names_are_gone
        return lambda: update.apply(None)

    assert torch.equal(trained(kind, options, own_step), trained(kind, options, lambda optimizer, _: optimizer.step))

import pytest
import torch
from torch.optim import lr_scheduler as theirs

from runner.config.clock import Clock
from runner.optim.lr_policy import Cosine
from tests.support.runs import TINY

AFTER = {
    "warmup_cosine": lambda optimizer: theirs.CosineAnnealingLR(optimizer, 18),
    "linear": lambda optimizer: theirs.LinearLR(optimizer, 1, 0, 18),
    "exponential": lambda optimizer: theirs.ExponentialLR(optimizer, 0.01 ** (1 / 18)),
    "step": lambda optimizer: theirs.StepLR(optimizer, 6),
    "multistep": lambda optimizer: theirs.MultiStepLR(optimizer, [12, 16]),
}


@pytest.mark.parametrize("policy", AFTER)
def test_warmup_first_is_torchs_sequence_of_a_warmup_and_the_curve(cli, policy):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    sequence = theirs.SequentialLR(optimizer, [theirs.LinearLR(optimizer, 0.1, 1, 12), AFTER[policy](optimizer)], [12])
    expected = []
    for _ in range(30):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        sequence.step()
    overrides = [f"lr_policy={policy}", "lr_policy.warmup_steps=12", "lr_policy.warmup_first=true", "optimizer.lr=0.5"]
    assert cli("plan", "--json", *TINY, "trainer.max_steps=30", *overrides).json()["lr"] == pytest.approx(expected)


def test_a_peak_under_nine_tenths_is_questioned():
    def concerns(**options):
        return Cosine(clock=Clock(100, 10), lr=0.1, **options).concerns()

    assert "peaks at 65%" in concerns(warmup_epochs=4)[0]  # (1 + cos(0.4 pi)) / 2
    assert concerns(warmup_steps=21) and not concerns(warmup_steps=20)
    assert "no effect" in concerns(warmup_first=True)[0]
    assert not concerns(warmup_epochs=4, warmup_first=True)

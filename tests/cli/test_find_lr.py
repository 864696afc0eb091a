from pathlib import Path

import pytest

from tests.support.runs import TINY

TARGET = "_target_:tests.support.teachers.parabola"
PARABOLA = [*TINY, "~task", f"+task={{{TARGET}}}", "optimizer.momentum=0", "optimizer.weight_decay=0"]


@pytest.mark.parametrize("extra", [[], ["guard.spike=3", f"updates.all={{params:rest,task:{{{TARGET}}}}}"]])
def test_the_losses_on_a_parabola_are_the_formulas_and_no_run_is_made(cli, extra):
    found = cli("find-lr", "--json", "--start=1e-4", "--end=100", *PARABOLA, *extra).json()
    rates, losses = found["lr"], found["loss"]
    assert rates == pytest.approx([1e-4 * 1e6 ** (step / 99) for step in range(len(rates))])
    expected = [loss * (1 - 2 * rate) ** 2 for loss, rate in zip(losses[:55], rates, strict=False)]
    assert losses[1:56] == pytest.approx(expected, rel=1e-4)
    assert found["diverged"] and 0.02 < found["suggestion"] < 1
    assert not list(Path().iterdir())


def test_a_rate_is_suggested_only_where_the_loss_fell(cli):
    assert "Suggestion, a tenth of that: optimizer.lr=" in cli("find-lr", *TINY).out
    assert "no learning rate is suggested" in cli("find-lr", *TINY, "--start=1e-9", "--end=1e-8", "--steps=20").out


@pytest.mark.parametrize("flag", ["--start=0", "--end=1e-9", "--end=nan", "--steps=3"])
def test_a_bad_range_is_refused(cli, flag):
    assert flag.partition("=")[0] in cli("find-lr", *TINY, flag, code=2).err

import random

import pytest
from scipy import stats

from runner.report.noise import lead


@pytest.mark.parametrize("seed", range(12))
def test_the_p_value_is_scipys(seed):
    draw = random.Random(seed)
    first = {str(n): draw.gauss(seed / 4, 1) for n in range(2 + seed % 5)}
    same = {name: draw.gauss(0, 1) for name in first}
    others = {f"x{n}": draw.gauss(0, 3) for n in range(2 + seed % 3)}
    a, b, c = (list(values.values()) for values in (first, same, others))
    assert lead(first, same).p == pytest.approx(stats.ttest_rel(a, b).pvalue, abs=1e-4)
    assert lead(first, others).p == pytest.approx(stats.ttest_ind(a, c, equal_var=False).pvalue, abs=1e-4)


@pytest.mark.parametrize(("second", "is_noise"), [([0.89, 0.93, 0.88], True), ([0.5, 0.52, 0.51], False)])
def test_the_leaderboard_says_when_the_lead_is_within_the_noise(second, is_noise, store, cli):
    for width, values in enumerate([[0.9, 0.91, 0.92], second]):
        for seed, value in enumerate(values):
            store(f"{width}-{seed}", [value], seed=seed, width=width)
    assert ("is within the noise" in cli("compare", "runs").out) == is_noise
    assert cli("compare", "runs", "--json").json()[0]["lead"]["within_noise"] == is_noise


def test_the_leaderboard_says_when_a_repeat_of_the_winner_failed(store, cli):
    store("a", [0.9], seed=0, width=1)
    store("b", [0.1], seed=1, width=1, status="diverged")
    store("c", [0.5], seed=0, width=2)
    assert "The mean of #1 has only 1 of its 2 repeats: 1 diverged." in cli("compare", "runs").out

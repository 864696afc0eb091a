import pytest

from runner.engine import stopping
from runner.engine.stopping import Requests, Stop


class TwoRanks:
    """The other rank casts the same votes."""

    size, leader = 2, True

    def __init__(self):
        self.votes = 0

    def vote(self, vote):
        self.votes += 1
        return lambda: vote


@pytest.mark.parametrize(
    ("seconds_a_step", "every_step", "votes", "stopped_at"),
    [(1, False, 102, 102), (1 / 64, True, 102, 102), (1 / 64, False, 9, 115)],
)
def test_ranks_with_short_steps_vote_four_times_a_second(monkeypatch, seconds_a_step, every_step, votes, stopped_at):
    """The signal comes in step 101. Short steps vote at steps 1, 2, 18, 34 and so on."""
    group, step = TwoRanks(), 0
    monkeypatch.setattr(stopping.time, "monotonic", lambda: step * seconds_a_step)
    requests = Requests(group, lambda: 15 * (step > 100), None, every_step=every_step)
    for step in range(1, 200):
        if requests.check(step)[0] is Stop.SIGNAL:
            break
    assert (step, requests.signal, group.votes) == (stopped_at, 15, votes)

import weakref

import torch

from runner.assembly.data.facts import Facts
from runner.system import progress


class Masks:
    """Counts how many of the arrays behind its items are alive at once."""

    def __init__(self):
        self.alive, self.most = weakref.WeakSet(), 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        both = torch.full((2, 4, 4), index % 5)
        self.alive.add(both.untyped_storage())
        self.most = max(self.most, len(self.alive))
        return both[0], both[1]


def test_sizes_are_measured_an_item_at_a_time_with_progress(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_FIRST_SECONDS", 0)
    caplog.set_level("INFO")
    facts, data = Facts({}), Masks()
    facts.learn_from(data)
    assert facts["num_classes"] == 5 and data.most <= 2
    assert "1 of 40" in caplog.text

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from runner.assembly.trials.cudnn import choose_benchmark
from runner.config.settings import TrainerSettings
from runner.parallel.hardware import configured
from runner.tasks.detection import Detection


@pytest.mark.parametrize(
    ("keys", "widths", "expected"),
    [
        ({}, [20], True),
        ({}, [20, 24, 28], False),
        ({"cudnn_benchmark": True}, [20, 24, 28], True),
        ({"cudnn_benchmark": False}, [20], False),
        ({"deterministic": True}, [20], False),
    ],
)
def test_kernels_are_timed_where_the_images_have_one_shape(keys, widths, expected):
    items = [(torch.zeros(3, 20, widths[i % len(widths)]), {"boxes": torch.zeros(i, 4)}) for i in range(30)]
    trainer, before = TrainerSettings(**keys), torch.backends.cudnn.benchmark
    settings = SimpleNamespace(trainer=trainer, seed=0)
    components = SimpleNamespace(
        facts=SimpleNamespace(has_samples=True),
        settings=settings,
        model=nn.Conv2d(3, 1, 1),
        train=items,
        seeded_as=lambda split: None,
        collate=Detection().collate,
    )
    with configured(1, trainer.deterministic, trainer.cudnn_benchmark):
        choose_benchmark(components, torch.device("cuda"))
        assert torch.backends.cudnn.benchmark == expected
    assert torch.backends.cudnn.benchmark == before


def test_timing_kernels_is_refused_in_a_deterministic_run(train):
    train("trainer.cudnn_benchmark=true", "trainer.deterministic=true", code=2)
    assert "would undo trainer.deterministic" in train.result.err

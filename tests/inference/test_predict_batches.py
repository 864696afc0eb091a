import json

import pytest
import torch

from runner.inference.load import Stored
from runner.inference.predict import predict
from tests.support.parts import Net
from tests.support.runs import record


@pytest.mark.parametrize(("overrides", "expected"), [([], [3, 3, 1]), (["loader.val_batch_size=5"], [5, 2])])
def test_a_device_gets_one_ranks_share_of_the_batch(train, monkeypatch, overrides, expected):
    run, sizes, forward = train("trainer.max_steps=1"), [], Net.forward
    (run / "run.json").write_text(json.dumps(record(run) | {"world_size": 4}))
    monkeypatch.setattr(Net, "forward", lambda self, images: sizes.append(len(images)) or forward(self, images))
    assert len(predict(Stored(str(run), overrides), torch.randn(7, 1, 4, 4))) == 7
    assert sizes == expected

"""Users' optimizers and their edits on the device. The expected weights are the CPU's."""

import pytest
import torch

import runner
from tests.support.optimizers import WITH_SAM, Adding, by_config, calling, head_only
from tests.support.parts import Blobs, Net, Trip
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import assert_close, assert_same_run, callback, weights

CASES = {
    "sam": [*WITH_SAM, calling("Unfreezing")],
    "lookahead": [*by_config("Lookahead", lr=0.01), "checkpoint.sharded=true"],
    "named entry": by_config("Counting", lr=0.1),
    "surgery": [calling("Signs"), calling("Decaying"), calling("Sampling"), "ema.decay=0.9"],
}


@pytest.fixture
def on(device):
    return [f"trainer.device={device}", "trainer.deterministic=true", "launcher.nproc=1", "loader.num_workers=0"]


@pytest.mark.parametrize("case", CASES)
def test_hidden_state_comes_back_on_the_device(train, cli, on, case):
    whole, stopped = train(*CASES[case], *on), train(*CASES[case], *on, callback("Trip", at=7), code=143)
    cli("resume", stopped)
    assert_same_run(stopped, whole)
    assert_close(weights(whole), weights(train(*CASES[case])), 1e-4)


def test_an_optimizer_from_python_has_the_parameters_on_the_device(on):
    def given():
        torch.manual_seed(0)
        return {"model": Net(), "train": Blobs(50), "optimizer": head_only, "callbacks": [Adding(3), Trip(7)]}

    with pytest.raises(SystemExit):
        runner.train(*on, *PLAIN, "loader.batch_size=12", "trainer.epochs=3", "logger=none", **given(), directory="run")
    expected, _ = plain_loop(head_only, before=lambda step, *both: step == 3 and Adding.add(*both))
    assert_close(runner.resume("run", **given()).model.state_dict(), expected.state_dict(), 1e-4)

import pytest
import torch

import runner
from tests.support.optimizers import calling
from tests.support.runs import assert_close, assert_same_run, weights

FREE = ["~optimizer", "+optimizer={_target_:schedulefree.AdamWScheduleFree,lr:0.01}"]


@pytest.mark.parametrize("average", [["ema.decay=0.9"], FREE, []], ids=["ema", "schedule-free", "none"])
def test_the_model_has_the_scored_weights_inside_and_no_bit_of_the_run_changes(train, average):
    config = ["+model.batch_norm=true", "+model.dropout=0.2", *average]
    run = train(*config, calling("Sampling"))
    assert train.result.out.count("keeps no average") == (0 if average else 1)
    assert_close(torch.load(run / "seen.pt"), weights(run), 0)
    assert_same_run(run, train(*config))


def looking(model, batch, run, looks):
    if looks:
        with torch.no_grad(), run.averaged():
            model(batch[0])
    return runner.Output({"loss": torch.nn.functional.cross_entropy(model(batch[0]), batch[1])})


def test_in_a_task_under_autocast_the_pass_after_it_has_the_training_weights(train):
    config = ["ema.decay=0.9", "trainer.precision=bf16", "~task", f"+task._target_={__name__}.looking"]
    assert_same_run(train(*config, "+task.looks=true"), train(*config, "+task.looks=false"))

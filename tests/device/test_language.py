"""Chunked loss and packing on the device."""

import pytest

from tests.device.cases import Case, check_against_the_cpu, waits_in
from tests.support.language import save_gpt2, sums

GPT = ["task=language_model", "model=gpt", "model.width=16", "model.depth=1", "model.heads=2"]
LORA = ["experiment=lora", "model.name=gpt2", "model.dropout=0"]


def packed(model, *more):
    save_gpt2(positions=128)
    return Case(
        [*model, *sums(), "data.context=128", "data.pack=true", "task.chunked=true", "loader.batch_size=2", *more]
    )


@pytest.mark.parametrize("model", [GPT, LORA], ids=["gpt", "lora"])
def test_packed_chunks_train_and_score_as_on_the_cpu(train, cli, device, model):
    check_against_the_cpu(packed(model), train, cli, device)


def test_chunks_make_the_host_wait_once_in_a_pass(train, device, waits):
    overrides = packed(GPT).on(device)
    few, many = (waits_in([*overrides, f"trainer.max_steps={steps}"], train, waits) for steps in (5, 25))
    more = many - few
    assert sum(more.values()) == 20 and all("chunked.py" in place for place in more), more

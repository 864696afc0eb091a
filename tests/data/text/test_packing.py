"""Packed windows, against the same examples one at a time."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import runner
from runner.data.text.instructions import Instructions
from runner.data.text.packing import windows_for
from runner.errors import ConfigError
from runner.models.gpt import GPT as Gpt
from tests.support.corpora import CORPUS, write_corpus
from tests.support.language import CAUSAL, GPT, QUICK, causal_model, save_gpt2, sums, write_lines
from tests.support.runs import assert_close, record, said, weights

SGD = ["optimizer=sgd", "optimizer.lr=0.01", "trainer.max_steps=2", "lr_policy=constant"]
GIVEN = [*QUICK[:-1], "task=language_model", *SGD]


def test_each_example_is_in_one_window_and_little_room_is_left():
    lengths = np.random.default_rng(0).lognormal(4, 0.8, 2000).clip(1, 512).astype(int)
    windows = windows_for(lengths, 512)
    members = [windows[index].tolist() for index in range(len(windows))]
    assert sorted(example for window in members for example in window) == list(range(2000))
    assert max(lengths[window].sum() for window in members) == 512
    assert len(windows) <= 1.01 * lengths.sum() / 512 + 1


def test_windows_hold_the_examples_whole_with_positions_that_restart():
    sums()
    apart, packed = (Instructions("sums.jsonl", "all", context=128, pack=pack) for pack in (False, True))
    found = Counter()
    for item in map(packed.__getitem__, range(len(packed))):
        starts = (item["position_ids"] == 0).nonzero().flatten()[1:]
        rows = (item[name].tensor_split(starts) for name in ("input_ids", "targets", "position_ids"))
        for tokens, following, positions in zip(*rows, strict=True):
            found[str((tokens.tolist(), following.tolist()))] += 1
            assert positions.tolist() == list(range(len(tokens)))
    assert found == Counter(str(tuple(row.tolist() for row in apart[index])) for index in range(20))
    assert len(packed) < 10 and packed.lengths.sum() == apart.lengths.sum()


@pytest.mark.parametrize(("base", "chunked"), [(GPT, "false"), (CAUSAL, "true")], ids=["gpt", "huggingface"])
def test_packing_changes_neither_the_weights_nor_the_validation_loss(train, cli, base, chunked):
    """Each step has all the examples."""
    save_gpt2(positions=128)
    base = [each for each in base if each != "optimizer=adamw"]
    options = [*sums(), "data.context=128", "data.val_share=0.4", "model.dropout=0", "loader.batch_size=20", *SGD]
    apart, packed = train(*options, base=base), train(*options, "data.pack=true", f"task.chunked={chunked}", base=base)
    assert record(packed)["facts"]["train_samples"] < record(apart)["facts"]["train_samples"] / 2
    assert_close(weights(packed), weights(apart))
    expected = pytest.approx(record(apart)["metrics"]["val/loss"], abs=1e-5)
    assert record(packed)["metrics"]["val/loss"] == expected
    for run, pack in ((packed, "false"), (apart, "true")):
        result = cli("eval", run, f"data.pack={pack}")
        assert result.json()["val/loss"] == expected and "training data" not in said(result)


def test_a_given_model_with_its_cache_on_keeps_examples_apart():
    model, data = causal_model(use_cache=True), [*sums(), "data.context=128", "data.val_share=0.4"]
    result, examples = runner.train(*GIVEN, *data, "data.pack=true", model=model), []
    for tokens, following in Instructions("sums.jsonl", "val", val_share=0.4):
        examples.append(F.cross_entropy(model(tokens[None]).logits[0], following, reduction="none")[following >= 0])
    assert result.metrics["val/loss"] == pytest.approx(torch.cat(examples).mean().item(), abs=1e-5)


class Leaking(Gpt):
    def forward(self, tokens, position_ids=None):
        return self.head(self.blocks(self.tokens(tokens) + self.positions(position_ids)))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Leaking(257, 64, 8, 1, 1), "sees the one before it"),
        (lambda: causal_model("mamba", state_size=2), "sees the one before it"),
        (lambda: nn.Embedding(257, 257), "a forward that takes position_ids"),
    ],
)
def test_a_model_in_which_documents_see_each_other_is_refused(make, words):
    with pytest.raises(ConfigError, match=words):
        runner.train(*GIVEN, *sums(), "data.pack=true", model=make())


def test_folds_of_windows_are_refused(train):
    train(*sums(), "data.pack=true", "data.folds=2", "data.fold=0", base=GPT, code=2)
    assert "data.pack" in said(train.result)


def test_a_masked_corpus_has_the_loss_of_its_documents_one_at_a_time(train):
    from runner.data.text.corpus import HeldOut

    write_corpus(shards=1)
    run = train("data.mask_documents=true", "data.context=64", "trainer.max_steps=2", base=CORPUS)
    model, losses = runner.load(run).model, []
    for item in HeldOut({"low": {"files": "low/*"}}, "low", context=64, val_share=0.2, mask_documents=True):
        starts = (item["position_ids"] == 0).nonzero().flatten()[1:]
        for tokens, following in zip(*(item[n].tensor_split(starts) for n in ("input_ids", "targets")), strict=True):
            losses.append(F.cross_entropy(model(tokens[None])[0], following, reduction="none")[following >= 0])
    assert record(run)["metrics"]["val/low/loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)


def test_copies_are_found_and_an_example_is_shown_as_without_packing(train, cli):
    write_lines("long.jsonl", [{"prompt": f"{n} " + "word " * 10, "answer": "yes"} for n in range(6)])
    data = ["data=instructions", "data.path=long.jsonl", "data.val_path=long.jsonl", "data.pack=true"]
    train(*data, "trainer.max_steps=1", base=GPT)
    assert "6 of its 6 samples are also in the training set" in said(train.result)
    assert "as the model sees it" in cli("plan", *GPT, *data).out

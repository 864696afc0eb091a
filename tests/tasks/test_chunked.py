"""`task.chunked`, against whole logits in plain PyTorch."""

import copy
import csv

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

import runner
from runner.errors import ConfigError
from runner.models.gpt import GPT as Gpt
from tests.support.language import CAUSAL, GPT, QUICK, causal_model, save_gpt2, sums
from tests.support.runs import assert_close, assert_same_run, record, said, weights

VOCABULARY, ROWS, LENGTH = 261, 4, 12
SGD = [*QUICK[:-1], "task=language_model", "optimizer=sgd", "optimizer.lr=0.05", "optimizer.momentum=0"]
SGD += ["optimizer.weight_decay=0", "lr_policy=constant", "trainer.max_steps=2", f"loader.batch_size={ROWS}"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("runner.tasks.chunked._CHUNK", 5 * VOCABULARY)


def rows():
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    return TensorDataset(tokens[:, :-1], tokens[:, 1:].masked_fill(tokens[:, 1:] % 3 == 0, -100))


def plain_loop(model):
    (tokens, following), optimizer, losses = rows().tensors, torch.optim.SGD(model.parameters(), 0.05), []
    for step in range(3):
        output = model(tokens)
        losses.append(F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), following.flatten()))
        if step < 2:
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    return [loss.item() for loss in losses]


def trained(model, *overrides):
    return runner.train(*SGD, *overrides, "hydra.run.dir=run", model=model, train=rows(), val=rows())


class Capped(Gpt):
    """Its head starts at zero, where a cap changes nothing."""

    def __init__(self):
        super().__init__(VOCABULARY, LENGTH, 8, 1, 1)
        nn.init.zeros_(self.head.weight)

    def forward(self, tokens):
        return torch.tanh(super().forward(tokens) / 30) * 30


class Nameless(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY))


class Named(Nameless):
    def get_output_embeddings(self):
        return self[1]


class ReadsTheWeight(Named):
    def forward(self, tokens):
        return F.linear(self[0](tokens), self[1].weight, self[1].bias)


class Logits(TorchDispatchMode):
    """Notes how many positions each product with the head's weight is for."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and result.shape[1] == VOCABULARY:
            self.rows.append(len(result))
        return result


MODELS = {
    "gpt": lambda: Gpt(VOCABULARY, LENGTH, 8, 1, 1),
    "named": Named,
    "tied": lambda: causal_model(tie_word_embeddings=True),
    "capped": lambda: causal_model("gemma2", final_logit_softcapping=2.0),
    "divided": lambda: causal_model("granite", logits_scaling=4.0),
    "multiplied": lambda: causal_model("cohere", logit_scale=0.25),
}


@pytest.mark.parametrize("name", MODELS)
def test_chunks_give_the_losses_and_weights_of_whole_logits(name):
    model = MODELS[name]()
    reference = copy.deepcopy(model)
    result, expected = trained(model, "task.chunked=true", "trainer.accumulate=2"), plain_loop(reference)
    assert [*(row["loss"] for row in result.steps()), result.metrics["val/loss"]] == pytest.approx(expected, rel=1e-5)
    assert_close(model.state_dict(), reference.state_dict())


def test_only_scored_positions_reach_the_head_and_only_a_few_at_a_time():
    class Watching:
        def at_start(self, run):
            logits.__enter__()

        def at_end(self, run):
            logits.__exit__(None, None, None)

    logits, scored = Logits(), int((rows().tensors[1] != -100).sum())
    runner.train(
        *SGD, "task.chunked=true", "trainer.val_every_steps=2", model=Named(), train=rows(), val=rows(),
        callbacks={"watching": Watching()},
    )  # fmt: skip
    assert max(logits.rows) == 5 and sum(logits.rows) == 3 * scored  # two steps and a validation


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(Capped, "changes the logits"), (Nameless, "does not name its last layer"), (ReadsTheWeight, "one call of its")],
)
def test_a_model_that_cannot_be_chunked_is_refused_or_gets_whole_logits(kind, reason, monkeypatch, caplog):
    with pytest.raises(ConfigError, match=reason):
        runner.train(*SGD, "task.chunked=true", model=kind(), train=rows())
    for module in ("tasks.language_model", "assembly.trials.language"):
        monkeypatch.setattr(f"runner.{module}.MOST_LOGITS", 100)
    model = kind()
    expected = plain_loop(copy.deepcopy(model))
    assert trained(model).metrics["val/loss"] == pytest.approx(expected[-1], rel=1e-5)
    assert reason in caplog.text


def test_auto_chunks_only_large_logits(train, monkeypatch):
    options = [*sums(), "trainer.max_steps=2", "loader.batch_size=4"]
    whole, chunks = train(*options, "task.chunked=false", base=GPT), train(*options, "task.chunked=true", base=GPT)
    assert (whole / "model.safetensors").read_bytes() != (chunks / "model.safetensors").read_bytes()
    assert_same_run(train(*options, base=GPT), whole)
    for module in ("tasks.language_model", "assembly.trials.language"):
        monkeypatch.setattr(f"runner.{module}.MOST_LOGITS", 100)
    assert_same_run(train(*options, base=GPT), chunks)
    assert "a few positions at a time" in said(train.result)
    # A subclass from before the key may read the logits.
    assert_close(weights(train(*options, "task._target_=tests.support.corpora.Noting", base=GPT)), weights(whole), 0)


def test_an_adapter_on_the_head_and_the_rows_of_eval_are_those_of_whole_logits(train, cli):
    found = []
    for chunked in ("true", "false"):
        options = ["adapter=lora", "adapter.targets=all", "trainer.max_steps=3", "loader.batch_size=4"]
        run = train(*sums(), *options, f"task.chunked={chunked}", "log.layers=true", base=GPT)
        cli("eval", run, "--samples", f"{chunked}.csv")
        with open(f"{chunked}.csv") as file:
            found.append([float(row[name]) for row in csv.DictReader(file) for name in ("loss", "count")])
    assert found[0] and found[0] == pytest.approx(found[1], rel=1e-5)


def test_metrics_that_need_logits_are_refused_with_chunks(train):
    metric = "+metrics.p={_target_:torchmetrics.text.Perplexity,ignore_index:-100}"
    train(*sums(), metric, "task.chunked=true", base=GPT, code=2)
    assert "task.chunked: `metrics` needs the whole logits" in said(train.result)


def test_chunks_in_mixed_precision_stay_near_whole_logits(train):
    save_gpt2()
    options = [*sums(), "model.dropout=0", "trainer.max_steps=3", "trainer.precision=bf16"]
    runs = [train(*options, f"task.chunked={chunked}", base=CAUSAL) for chunked in ("true", "false")]
    assert record(runs[0])["metrics"]["val/loss"] == pytest.approx(record(runs[1])["metrics"]["val/loss"], rel=2e-3)


@pytest.mark.parametrize("parallel", ["fsdp", pytest.param("ddp", marks=pytest.mark.slow)])
def test_chunks_on_two_ranks_give_the_weights_of_whole_logits_on_one(train, spawn, parallel):
    """Under FSDP, this model's head is gathered on its own."""
    options = [*sums(), "optimizer=sgd", "trainer.max_steps=3", "loader.batch_size=5"]
    options += ["model._target_=tests.support.pieces.tiny_gpt"]
    base = [each for each in GPT if each != "optimizer=adamw"]
    ranks = ["launcher.nproc=2", f"trainer.parallel={parallel}", "task.chunked=true", "hydra.run.dir=ranks"]
    command, alone = spawn(*base, *options, *ranks), train(*options, base=base)
    command.wait(0)
    assert parallel == "ddp" or "head" in record("ranks")["facts"]["fsdp_layers"]
    assert_close(weights("ranks"), weights(alone))


@pytest.mark.slow
def test_a_compiled_model_with_chunks_compiles_once_and_gives_the_same_weights():
    from torch._dynamo.utils import counters

    model = MODELS["gpt"]()
    reference = copy.deepcopy(model)
    counters.clear()
    trained(model, "task.chunked=true", "trainer.compile=true")
    plain_loop(reference)
    assert_close(model.state_dict(), reference.state_dict())
    assert counters["stats"]["unique_graphs"] == 1

import csv
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from runner.errors import ConfigError
from runner.models.huggingface import huggingface_model
from runner.tasks.language_model import LanguageModel
from runner.tasks.model_loss import ModelLoss
from tests.support.language import CAUSAL, QUICK, save_bert, save_gpt2, sums
from tests.support.own_loss import HERE, on_bert, save_t5, sentences
from tests.support.runs import ROOT, TINY, assert_close, record, said, weights

ONE_STEP = [
    "optimizer=sgd",
    "optimizer.lr=0.5",
    "optimizer.weight_decay=0",
    "lr_policy=constant",
    "trainer.max_steps=1",
]
ACCURACY = "+metrics.hits={_target_:torchmetrics.Accuracy,task:multiclass,num_classes:auto}"


def samples_loss(cli, run):
    cli("eval", run, "--samples", "rows.csv")
    with open("rows.csv") as file:
        rows = [(float(row["loss"]), float(row["count"])) for row in csv.DictReader(file)]
    return sum(loss * count for loss, count in rows) / sum(count for _, count in rows)


def each_alone(model, items):
    """The logits and labels of all words, with no padding and no loss of transformers."""
    logits = torch.cat([model(torch.tensor([item["input_ids"]])).logits[0, 1:-1] for item in items])
    return logits, torch.tensor([tag for item in items for tag in item["labels"][1:-1]])


@pytest.mark.parametrize("split", ["trainer.accumulate=3", pytest.param("launcher.nproc=2", marks=pytest.mark.slow)])
def test_every_scored_label_weighs_the_same(train, cli, spawn, split):
    save_bert()
    huggingface_model("bert", "TokenClassification").save_pretrained("bert")
    options = [*QUICK[:-1], *on_bert(), *ONE_STEP, "model.dropout=0", "model.classes=[even,odd]", ACCURACY, split]
    options += ["loader.batch_size=40", "loader.val_batch_size=4"]
    if "nproc" in split:
        spawn(*options, f"hydra.run.dir={(run := Path('ranks'))}").wait(0)
    else:
        run = train(base=options)
    model = huggingface_model("bert", "TokenClassification", dropout=0)
    F.cross_entropy(*each_alone(model, sentences(40, 40, True))).backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    assert_close(weights(run), model.state_dict())
    with torch.no_grad():
        logits, tags = each_alone(model, sentences(11, 11, True))
    found = record(run)["metrics"]
    assert found["val/loss"] == pytest.approx(float(F.cross_entropy(logits, tags)), abs=1e-5)
    assert found["val/hits"] == pytest.approx(float((logits.argmax(1) == tags).float().mean()))
    assert samples_loss(cli, run) == pytest.approx(found["val/loss"], abs=1e-5)


def test_a_masked_model_is_scored_on_the_same_masks_and_exported_with_its_tokenizer(train, cli):
    from transformers import pipeline

    save_bert()
    # Many of these passes have no masked word.
    run = train("trainer.max_steps=2", "loader.batch_size=4", "trainer.accumulate=4", base=QUICK + on_bert("MaskedLM"))
    assert all(tensor.isfinite().all() for tensor in weights(run).values())
    loss = record(run)["metrics"]["val/loss"]
    assert cli("eval", run).json()["val/loss"] == loss and samples_loss(cli, run) == pytest.approx(loss, abs=1e-5)
    cli("export", run, "--huggingface", "-o", "folder")
    assert len(pipeline("fill-mask", "folder", device="cpu")("very [MASK] film")) == 5


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **fields):
        return self.inner(**fields)


@torch.no_grad()
def test_a_causal_models_first_label_does_not_count():
    model, tokens, task = save_gpt2(), torch.arange(10).view(2, 5), ModelLoss()
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 9, -100), "id": ["a", "b"]}
    task.prepare(model, {})
    output = task(model, batch)
    assert output.count == 7 and task.score_samples(output)["count"].tolist() == [4, 3]
    task.prepare(Wrapper(model), {})
    with pytest.raises(ConfigError, match=r"task\.count=next_labels"):
        task.evaluator().update(Wrapper(model), batch, 2)
    assert ModelLoss("next_labels")(Wrapper(model), batch).count == 7
    assert ModelLoss("samples")(model, batch).count is None


def test_a_model_that_returns_only_its_loss_is_scored_by_samples_and_refuses_metrics(train, cli):
    own = [*TINY, "task=model_loss", "~model", f"+model._target_={HERE}.Squares", "optimizer.lr=1e-3"]
    run = train("trainer.max_steps=1", base=own)
    assert samples_loss(cli, run) == pytest.approx(record(run)["metrics"]["val/loss"], rel=1e-5)
    train(ACCURACY, base=own, code=2)
    assert "gives no predictions" in said(train.result)


def test_the_plain_model_has_no_head_and_no_loss():
    save_bert()
    model = huggingface_model("bert", "AutoModel")
    assert type(model).__name__ == "BertModel"
    with pytest.raises(ConfigError, match="returned no loss"):
        ModelLoss()(model, {"input_ids": torch.tensor([[2, 5, 3]])})
    with pytest.raises(ConfigError, match="has another size"):
        huggingface_model("bert", "AutoModel", config={"intermediate_size": 8})


def test_a_sequence_to_sequence_model_is_refused_by_instructions(train):
    save_t5()
    for kind in ("auto", "Seq2SeqLM"):
        train(*sums(), "model.name=t5", f"model.kind={kind}", base=CAUSAL, code=2)
        assert "examples/seq2seq" in said(train.result)
    with pytest.raises(ConfigError, match="sequence-to-sequence"):
        LanguageModel().prepare(huggingface_model("t5", "Seq2SeqLM"), {})


def test_a_decoder_that_can_stand_alone_still_trains_with_a_warning(caplog):
    from transformers import BartConfig

    BartConfig(vocab_size=16, d_model=16, encoder_layers=1, decoder_layers=1).save_pretrained("bart")
    model = huggingface_model("bart", pretrained=False, task="language_model")
    LanguageModel().prepare(model, {})
    assert type(model).__name__ == "BartForCausalLM" and "only its decoder is used" in caplog.text


@pytest.mark.slow
def test_the_sequence_to_sequence_example_learns_and_is_exported(train, cli, monkeypatch):
    shutil.copytree(ROOT / "examples/seq2seq", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("outputs"))
    monkeypatch.syspath_prepend(".")
    save_t5()
    sums()
    options = [*QUICK, "model.name=t5", "data.path=sums.jsonl", "trainer.max_steps=6"]
    before, run = (train(f"optimizer.lr={rate}", base=options) for rate in (1e-9, 0.03))
    assert record(run)["metrics"]["val/loss"] < record(before)["metrics"]["val/loss"] - 0.1
    assert "with its tokenizer" in cli("export", run, "--huggingface").out


@pytest.mark.parametrize("adapter", ["none", pytest.param("lora", marks=pytest.mark.slow)])
def test_trained_weights_in_half_precision_get_a_warning(train, adapter):
    save_gpt2()
    train(*sums(), "model.dtype=bfloat16", f"adapter={adapter}", "trainer.max_steps=1", base=CAUSAL)
    is_warned = "less than 1/512 of a weight" in said(train.result) and "model.dtype=float32" in said(train.result)
    assert is_warned == (adapter == "none")
    every = torch.linspace(1, 2, 129, dtype=torch.bfloat16)
    assert all((every.float() * (1 + sign / 513)).bfloat16().equal(every) for sign in (1, -1))

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torchmetrics import Metric, MetricCollection, text
from torchmetrics.functional import text as plain

from runner.models.gpt import GPT
from runner.tasks.answers import Answers
from runner.tasks.decoding import Decoder
from runner.tasks.metrics import Metrics
from tests.support.language import CAUSAL, CHAT, save_gpt2, sums
from tests.support.language import GPT as OWN_GPT
from tests.support.runs import record, said

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [3], [9, 1, 4], [2, 2]]
METRICS = [
    "+metrics.cer._target_=torchmetrics.text.CharErrorRate",
    "+metrics.chrf._target_=torchmetrics.text.CHRFScore",
    "+metrics.rouge={_target_:torchmetrics.text.ROUGEScore,rouge_keys:[rouge1,rougeL]}",
]


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=261, initializer_range=0.5, **sizes))


MODELS = {"gpt": lambda: GPT(261, 12, 16, 1, 2), "gpt2": save_gpt2, "llama": llama, "half": lambda: llama().bfloat16()}


def greedy(model, prompt, limit, stops=()):
    new = []
    while len(new) < limit:
        output = model(torch.tensor([(prompt + new)[-12:]]))
        if (token := int(getattr(output, "logits", output)[0, -1].argmax())) in stops:
            break
        new.append(token)
    return new


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_batch_gives_each_prompt_what_a_plain_loop_does(name):
    torch.manual_seed(0)
    model, limits = MODELS[name]().eval(), [9, 14, 2, 8]  # They outgrow the window.
    stops = {greedy(model, PROMPTS[3], 3)[-1]}
    expected = [greedy(model, prompt, limit, stops) for prompt, limit in zip(PROMPTS, limits, strict=True)]
    assert Decoder(261, stops, 12)(model, PROMPTS, limits, settles=True) == expected


class Tied(nn.Module):
    """Tokens 1 and 2 are so close that the size of the batch decides."""

    def forward(self, tokens):
        return torch.tensor([0, 1 + 1e-6 * (1.5 - len(tokens)), 1]).expand(*tokens.shape, 3)


def test_rounding_in_a_batch_changes_no_answer():
    assert Decoder(3, (), None)(Tied(), [[0], [0, 0]], [2, 2], settles=True) == [[1, 1], [1, 1]]


def test_the_prompt_is_all_before_the_last_answer():
    def echo(model, prompts, limits, settles):
        assert limits == [4, 5]
        return prompts

    echo.stops = {9}
    tokens = torch.tensor([[1, 2, 9, 3, 4, 5], [1, 2, 0, 0, 0, 0]])
    following = torch.tensor([[2, 9, -100, 4, 5, 9], [-100, 7, -100, -100, -100, -100]])
    found = Answers(echo, lambda row: "".join(map(str, row)), 7, 5)(nn.Identity(), (tokens, following))
    assert found == (["1293", "12"], ["45", "7"])


class Exact(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("hits", torch.tensor(0), "sum")

    def update(self, found: list[str], true: list[str]):
        self.hits += sum(a == b for a, b in zip(found, true, strict=True))

    def compute(self):
        return self.hits


def test_each_text_metric_gets_its_own_form_and_merges_over_ranks():
    found = ["the cat sat on a mat today", "yes", "it is four of them"]
    true = ["the cat sat on the mat today", "yes", "it is four of those"]
    several = [[each] for each in true]
    cases = {
        "bleu": (text.BLEUScore(), plain.bleu_score(found, several)),
        "sacre": (text.SacreBLEUScore(), plain.sacre_bleu_score(found, several)),
        "chrf": (text.CHRFScore(), plain.chrf_score(found, several)),
        "ter": (text.TranslationEditRate(), plain.translation_edit_rate(found, several)),
        "eed": (text.ExtendedEditDistance(), plain.extended_edit_distance(found, several)),
        "edit": (text.EditDistance(), (3 + 0 + 3) / 3),
        "rouge/rouge1_recall": (text.ROUGEScore(rouge_keys="rouge1"), (6 / 7 + 1 + 4 / 5) / 3),
        "squad/exact_match": (text.SQuAD(), 200 / 3),  # It drops articles.
        "both/WordErrorRate": (MetricCollection([text.WordErrorRate(), text.CharErrorRate()]), 2 / 13),
        "own": (Exact(), 1),
    }
    metrics = Metrics({name.partition("/")[0]: metric for name, (metric, _) in cases.items()})
    ranks = [metrics.fresh() for _ in range(3)]
    ranks[0].update_texts(found[:1], true[:1])
    ranks[1].update_texts(found[1:], true[1:])
    results = ranks[0].compute([rank.state() for rank in ranks])
    assert {name: float(results[name]) for name in cases} == pytest.approx({k: float(v) for k, (_, v) in cases.items()})


def test_validation_scores_the_answers_that_predict_gives(train, cli):
    save_gpt2(template=CHAT)
    sums("val.jsonl", 7)
    options = [*sums(), "data.val_path=val.jsonl", *METRICS, "trainer.val_new_tokens=12", "loader.val_batch_size=4"]
    beside = "+metrics.ppl._target_=torchmetrics.text.Perplexity"
    run = train(*options, beside, "trainer.max_steps=10", "optimizer.lr=0.03", base=CAUSAL)
    lines = cli("predict", run, "val.jsonl", "--max-new-tokens=12", "--json").out.splitlines()
    found = [json.loads(line)["text"].strip() for line in lines]
    true = [json.loads(line)["answer"] for line in Path("val.jsonl").read_text().splitlines()]
    metrics = record(run)["metrics"]
    assert metrics["val/chrf"] == pytest.approx(float(plain.chrf_score(found, [[each] for each in true])))
    assert metrics["val/chrf"] > 0 and metrics["val/cer"] == pytest.approx(float(plain.char_error_rate(found, true)))
    assert metrics["val/ppl"] == pytest.approx(metrics["val/perplexity"], rel=1e-4)
    alone = cli("eval", run, "loader.val_batch_size=1", "metrics.ppl=null", "task.chunked=true").json()
    assert (alone["val/cer"], alone["val/chrf"]) == (metrics["val/cer"], metrics["val/chrf"])


def test_text_metrics_need_instructions_that_are_not_packed(train, cli):
    train(*sums(), "data.pack=true", METRICS[0], base=OWN_GPT, code=2)
    assert "Set data.pack=false, or remove the metric" in said(train.result)
    packed = train(*sums(), "data.pack=true", "trainer.max_steps=1", base=OWN_GPT)
    assert "val/cer" in cli("eval", packed, "data.pack=false", METRICS[0], "trainer.val_new_tokens=2").json()
    Path("a.txt").write_text("a cab, a bad cab. " * 30)
    train("data=text", "data.path=a.txt", "data.context=8", METRICS[0], base=OWN_GPT, code=2)
    assert "only for task=language_model with data=instructions" in said(train.result)


@pytest.mark.slow
def test_ranks_score_as_one_does_and_fsdp_is_refused(spawn, cli):
    save_gpt2()
    options = [*CAUSAL, *sums(count=50), *METRICS, "trainer.max_steps=2", "loader.val_batch_size=4", "launcher.nproc=2"]
    spawn(*options, "hydra.run.dir=two").wait(0)
    found = {name: value for name, value in record("two")["metrics"].items() if name.startswith("val/")}
    alone = cli("eval", "two").json()
    assert {name: alone[name] for name in found} == pytest.approx(found, rel=1e-5)
    spawn(*options, "trainer.parallel=fsdp", "hydra.run.dir=sharded").wait(2)

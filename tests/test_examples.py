import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import runner
from runner.data.images.fashion_mnist import DEBIAN
from tests.device.cases import QUIET
from tests.device.test_examples import PROJECTS
from tests.support.language import CHAT, save_tokenizer, write_lines
from tests.support.runs import ROOT, record


def enter(name, monkeypatch):
    shutil.copytree(ROOT / "examples" / name, name, ignore=shutil.ignore_patterns("outputs"))
    monkeypatch.chdir(name)


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize(
    ("name", "metric", "pictures"),
    [("dcgan", "val/distance", "val/samples"), ("beta_vae", "val/nats", "samples"), ("byol", "val/accuracy", None)],
)
def test_an_example_trains_as_it_is_and_shows_its_pictures(spawn, monkeypatch, name, metric, pictures):
    enter(name, monkeypatch)
    command = spawn("debug=smoke", "loader.val_batch_size=256", "hydra.run.dir=run")
    command.wait(0)
    assert "Warning" not in command.output and record("run")["monitor"]["metric"] == metric
    assert record("run")["metrics"][metric] > 0
    assert not pictures or pictures in EventAccumulator("run/tensorboard").Reload().Tags()["images"]


class FirstStep:
    def at_start(self, run):
        torch.save(run.model, "first.pt")
        torch.save([run.train_set[n] for n in range(8)], "items.pt")


def losses_of(name, monkeypatch, *overrides):
    enter(name, monkeypatch)
    plain = ["trainer.device=cpu", "trainer.max_steps=3", "loader.shuffle=false", "lr_policy=constant"]
    result = runner.train(*PROJECTS[name]().overrides, *QUIET, *plain, *overrides, callbacks=[FirstStep()])
    return [row["loss"] for row in result.steps()], torch.load("first.pt", weights_only=False)


def test_dpo_reads_whole_chats_through_the_template():
    tokenizer = save_tokenizer("t", CHAT)
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}] for text in ("yes", "no")]
    write_lines("a.jsonl", [dict(zip(("chosen", "rejected"), chats, strict=True))])
    ((chosen, rejected),) = runpy.run_path(ROOT / "examples/dpo/dpo.py")["pairs"]("a.jsonl", "t", 64, "train", 0)
    assert tokenizer.decode(chosen[0]) == "<|turn|>user\nHi<|done|>\n<|turn|>assistant\nyes"
    assert tokenizer.decode(rejected[1][rejected[1] >= 0]) == "no<|end|>"


@pytest.mark.parametrize("overrides", [[], ["adapter=none", "frozen.reference=${model}"]], ids=["adapter", "frozen"])
def test_dpo_has_the_losses_of_the_formula_in_a_plain_loop(monkeypatch, overrides):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    found, model = losses_of("dpo", monkeypatch, "optimizer.lr=1e-3", *overrides)
    reference, tokenizer = AutoModelForCausalLM.from_pretrained("gpt2"), AutoTokenizer.from_pretrained("gpt2")

    def log_ratio(prompt, answer):
        start, tokens = len(tokenizer.encode(prompt)), tokenizer.encode(prompt + answer + tokenizer.eos_token)
        own, base = (m(torch.tensor([tokens])).logits[0].log_softmax(1) for m in (model, reference))
        return sum((own - base.detach())[place - 1, tokens[place]] for place in range(start, len(tokens)))

    records = list(map(json.loads, Path("pairs.jsonl").read_text().splitlines()))[3:]
    optimizer, expected = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), []
    for batch in (records[:8], records[8:16], records[16:24]):
        margins = [log_ratio(r["prompt"], r["chosen"]) - log_ratio(r["prompt"], r["rejected"]) for r in batch]
        loss = -torch.sigmoid(0.1 * torch.stack(margins)).log().mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        expected.append(loss.item())
    assert found == pytest.approx(expected, abs=1e-5) and abs(expected[2] - expected[0]) > 1e-3


def test_distillation_has_the_loss_of_the_formula(monkeypatch):
    found, student = losses_of("distillation", monkeypatch)
    images, labels = torch.utils.data.default_collate(torch.load("items.pt", weights_only=False))
    p, q = ((model(images) / 4).softmax(1) for model in (runner.load("outputs/teacher").model, student))
    hard = -student(images).softmax(1)[range(8), labels].log().mean()
    assert found[0] == pytest.approx((hard + 16 * (p * (p / q).log()).sum(1).mean()).item() / 2, abs=1e-5)

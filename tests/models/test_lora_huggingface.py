import json
from pathlib import Path

import pytest
import torch

import runner
from runner.data.text.instructions import Instructions
from tests.support.adapted import tiny_folder
from tests.support.runs import rows, weights

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
TOKENS = torch.arange(1, 13).view(2, 6)
QUICK = ("trainer.threads=1", "trainer.device=cpu", "logger=none", "loader.batch_size=2", "trainer.max_steps=3")
RECIPE = ("experiment=lora", "data.path=sums.jsonl", *QUICK)


@pytest.fixture(autouse=True)
def sums(workspace):
    records = [{"prompt": f"{n}+{n**3}", "answer": f"It is {n + n**3}" + "!" * (n % 2)} for n in range(7)]
    Path("sums.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


@torch.no_grad()
def assert_same_logits(opened, run):
    torch.testing.assert_close(opened(TOKENS).logits, runner.load(run).model(TOKENS).logits, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_distilgpt2_has_the_losses_of_transformers_trainer(train, cli):
    pytest.importorskip("accelerate")
    name, dropouts = "distilbert/distilgpt2", dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    try:
        base = transformers.AutoModelForCausalLM.from_pretrained(name, **dropouts)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    same = ("model.dropout=0", "loader.shuffle=false", "lr_policy=constant", "lr_policy.warmup_share=0")
    run = train(*RECIPE, *same, "log.period=1", "log.window=1", base=[])

    # The Trainer's labels are the tokens themselves.
    items = [
        {"input_ids": [*tokens.tolist(), int(after[-1])], "labels": [-100, *after.tolist()]}
        for tokens, after in map(Instructions("sums.jsonl", "train", name).__getitem__, range(6))
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    arguments = transformers.TrainingArguments(
        "theirs", per_device_train_batch_size=2, max_steps=3, learning_rate=2e-3, lr_scheduler_type="constant",
        train_sampling_strategy="sequential", logging_steps=1, save_strategy="no", report_to="none", use_cpu=True,
    )  # fmt: skip
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True))
    trainer = transformers.Trainer(model, arguments, transformers.DataCollatorForSeq2Seq(tokenizer), items)
    trainer.train()
    theirs = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    ours = [row["loss"] for row in rows(run, "loss")]
    assert len(theirs) == 3 and ours == pytest.approx(theirs, abs=1e-4)

    assert max(file.stat().st_size for file in [*run.glob("checkpoints/*.pt"), run / "model.safetensors"]) < 5e6
    cli("export", run, "--huggingface")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(str(run / "export/huggingface")), run)


def test_a_folder_opens_as_adapter_or_merged_and_replaces_only_an_export(train, cli):
    run = train(*RECIPE, f"model.name={tiny_folder('tiny', 'gpt2')}", "optimizer.lr=0.05", base=[])
    cli("export", run, "--huggingface", "-o", "out")
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained("out"), run)
    assert transformers.AutoTokenizer.from_pretrained("out").eos_token == "<end>"
    chat = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2"}, {"role": "user", "content": "?"}]
    prompt = transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
    assert prompt == "### User\n1+1\n\n### Assistant\n2<end>### User\n?\n\n### Assistant\n"
    Path("out/notes.txt").write_text("mine")
    cli("export", run, "--huggingface", "--merge", "-o", "out")
    assert not Path("out/adapter_config.json").exists() and Path("out/notes.txt").exists()
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained("out"), run)
    assert "neither empty nor" in cli("export", run, "--huggingface", "-o", "tiny", code=2).err

    second = train(*RECIPE, "model.name=tiny", f"init_from={run}", base=[])
    assert "--merge" in cli("export", second, "--huggingface", code=2).err
    cli("export", second, "--huggingface", "--merge")


def test_an_adapter_on_a_half_precision_base_trains_in_single(train, cli):
    run = train(*RECIPE, f"model.name={tiny_folder('tiny', 'gpt2')}", "model.dtype=bfloat16", base=[])
    assert {tensor.dtype for tensor in weights(run).values()} == {torch.float32}
    cli("export", run, "--huggingface")


@pytest.mark.parametrize(("adapter", "flags"), [("lora", []), ("lora", ["--merge"]), ("none", [])])
def test_a_classifier_keeps_its_new_head_and_its_labels(train, cli, adapter, flags):
    data = "{_target_:tests.support.adapted.Texts,tokenizer:tiny}"
    model = ("model=huggingface", f"model.name={tiny_folder('tiny', 'distilbert')}", f"adapter={adapter}")
    sets = ("~data.train", "~data.val", f"+data.train={data}", f"+data.val={data}")
    run = train(*QUICK, *model, *sets, base=[])
    cli("export", run, "--huggingface", *flags, "-o", "out")
    is_adapter = adapter == "lora" and not flags
    options = {"config": transformers.AutoConfig.from_pretrained("out/model_config")} if is_adapter else {}
    opened = transformers.AutoModelForSequenceClassification.from_pretrained("out", **options)
    assert opened.config.id2label == {0: "ant", 1: "bee", 2: "cow"}
    assert opened.classifier.bias.any()  # It begins at zero.
    assert_same_logits(opened, run)


def test_other_models_are_pointed_to_the_plain_export(train, cli):
    run = train()
    assert "not a model of transformers" in cli("export", run, "--huggingface", code=2).err
    assert "--merge is for" in cli("export", run, "--merge", code=2).err

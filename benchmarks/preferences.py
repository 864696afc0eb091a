"""The losses of examples/dpo beside those of TRL's `DPOTrainer`. Nothing is timed."""

import json
import shutil
import tempfile
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

import torch

import runner
from tests.support.language import save_tokenizer

EXAMPLE = Path(__file__).parents[1] / "examples/dpo"
STEPS, PAIRS, RATE, BETA, RANK, TOLERANCE = 3, 4, 1e-3, 0.1, 4, 1e-4
RECORDS = [
    {"prompt": f"{n} + {n}?", "chosen": f" It makes {2 * n}.", "rejected": " No" + "!" * (n % 5)}
    for n in range(STEPS * PAIRS)
]


def dpo(_repeats: int) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("outputs"))
        Path("pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
        tokenizer = save_tokenizer("llama")
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)).save_pretrained(
            "llama"
        )
        print("| Reference | Step | runner | TRL | Difference |\n|---|---|---|---|---|")
        for name, has_adapter in (("`run.adapter_off()`", True), ("`run.frozen`", False)):
            with redirect_stdout(StringIO()):
                ours, first = _with_runner(has_adapter)
                theirs = _with_trl(first if has_adapter else None)
            for step, (one, other) in enumerate(zip(ours, theirs, strict=True)):
                print(f"| {name} | {step} | {one:.6f} | {other:.6f} | {abs(one - other):.1e} |")
            torch.testing.assert_close(ours, theirs, atol=TOLERANCE, rtol=0)


class _FirstWeights:
    def at_start(self, run: runner.Run) -> None:
        torch.save(run.weights(), "first.pt")


def _with_runner(has_adapter: bool) -> tuple[list[float], dict[str, torch.Tensor]]:
    result = runner.train(
        *([f"adapter.rank={RANK}"] if has_adapter else ["adapter=none", "frozen.reference=${model}"]),
        *("model.name=llama", "data.path=pairs.jsonl", "data.val_share=0", "data.val=null", "loader.shuffle=false"),
        *(f"loader.batch_size={PAIRS}", f"optimizer.lr={RATE}", f"task.beta={BETA}", "lr_policy=constant"),
        *("trainer.device=cpu", "logger=none"),
        callbacks=[_FirstWeights()],
    )
    return [float(row["loss"]) for row in result.steps()], torch.load("first.pt")


def _with_trl(adapted: dict[str, torch.Tensor] | None) -> list[float]:
    """`adapted`: runner's first weights, because an adapter's are random."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    model, reference = (AutoModelForCausalLM.from_pretrained("llama") for _ in range(2))
    settings = DPOConfig(
        "trl",
        max_steps=STEPS,
        per_device_train_batch_size=PAIRS,
        learning_rate=RATE,
        beta=BETA,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = DPOTrainer(
        model,
        None if adapted else reference,
        settings,
        train_dataset=Dataset.from_list(RECORDS),
        processing_class=AutoTokenizer.from_pretrained("llama"),
        peft_config=LoraConfig(r=RANK, lora_alpha=16, task_type="CAUSAL_LM") if adapted else None,
    )
    if adapted:
        model.load_state_dict(adapted)
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]

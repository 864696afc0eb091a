"""LoRA on a small Llama beside TRL's SFTTrainer: the peak memory of a large vocabulary, and instructions' speed."""

import ast
import json
import multiprocessing
import os
import re
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import runner
from runner.data.text.instructions import Instructions
from runner.tasks.chunked import ChunkedHead
from runner.tasks.language_model import LanguageModel

TOKENIZER, CONTEXT, EXAMPLES, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 48, 8
TARGETS = ["q_proj", "v_proj"]
_RUNNER = ["task=language_model", "adapter=lora", f"adapter.targets=[{','.join(TARGETS)}]", "optimizer=adamw"]
_RUNNER += ["lr_policy=constant", "trainer.epochs=1", "trainer.threads=1", "trainer.device=cpu", "logger=none"]
_RUNNER += ["loader.num_workers=0", "trainer.clip_grad_norm=1"]
_RATE = 1e-9  # so that every order of the examples gives the same mean loss


@dataclass
class Tally:
    """Of the steps alone, without the start and the saving."""

    loss: float = 0.0  # summed over the scored tokens
    tokens: int = 0
    times: list[float] = field(default_factory=list)
    peak_mib: float = 0.0
    in_the_head: float = 0.0  # seconds, with the loss and its gradients

    def add(self, mean: torch.Tensor, count: torch.Tensor) -> None:
        self.loss, self.tokens = self.loss + float(mean.detach()) * int(count), self.tokens + int(count)

    def note_time(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())

    @property
    def speed(self) -> float:
        return self.tokens / (self.times[-1] - self.times[0])


def llama(vocab_size: int, layers: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "num_hidden_layers": layers}
    # Weights that are large enough for the loss to show if one example sees another.
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, initializer_range=0.1, use_cache=False, **sizes))


def with_runner(model: nn.Module, overrides: list[str], **objects: Any) -> Tally:
    tally, call, head = Tally(), LanguageModel.__call__, ChunkedHead.__call__

    def counted(task: LanguageModel, model: nn.Module, batch: Any) -> runner.Output:
        output = call(task, model, batch)
        if tally.times and model.training:
            tally.add(output.losses["loss"], output.count)
        return output

    def timed(chunks: ChunkedHead, hidden: torch.Tensor) -> torch.Tensor:
        began, result = time.perf_counter(), head(chunks, hidden)
        tally.in_the_head += (time.perf_counter() - began) * bool(tally.times)
        return result

    class Timing:
        def at_start(self, run: runner.Run) -> None:
            tally.note_time()

        after_step = at_start

    LanguageModel.__call__, ChunkedHead.__call__ = counted, timed  # This process ends with the run.
    runner.train(*_RUNNER, f"optimizer.lr={_RATE}", *overrides, model=model, callbacks={"time": Timing()}, **objects)
    return tally


def with_trl(model: nn.Module, items: Any, **settings: Any) -> Tally:
    """It gets runner's tokens, and is spared its default of gradient checkpointing unless `settings` ask for it."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    tally = Tally()

    class Counting(SFTTrainer):
        def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
            loss = super().training_step(model, inputs, num_items_in_batch)
            tally.add(loss, (inputs["labels"][:, 1:] != -100).sum())
            return loss

    class Timing(TrainerCallback):
        on_train_begin = on_step_end = staticmethod(tally.note_time)

    rows = [
        {"input_ids": [*tokens.tolist(), int(following[-1])], "completion_mask": [0, *(following >= 0).long().tolist()]}
        for tokens, following in (items[index] for index in range(len(items)))
    ]
    fixed = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    fixed |= {"num_train_epochs": 1, "learning_rate": _RATE, "completion_only_loss": True}
    Counting(
        model,
        SFTConfig("trl", **{"gradient_checkpointing": False} | fixed | settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(TOKENIZER),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules=TARGETS, task_type="CAUSAL_LM"),
        callbacks=[Timing()],
    ).train()
    return tally


def _random_rows() -> torch.utils.data.TensorDataset:
    tokens = torch.randint(128_000, (8, 1025), generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:])


def _runner_memory(*overrides: str) -> Tally:
    return with_runner(llama(128_000, 2), ["loader.batch_size=4", *overrides], train=_random_rows())


def _trl_memory(**settings: Any) -> Tally:
    return with_trl(llama(128_000, 2), _random_rows(), per_device_train_batch_size=4, max_length=1025, **settings)


def logits(_: int) -> None:
    """Two steps of 4 x 1,024 tokens. The memory is the process's resident peak, with Python and its libraries."""
    entrants = {
        "runner": _runner_memory,
        "runner, task.chunked=false": partial(_runner_memory, "task.chunked=false"),
        "TRL": partial(_trl_memory, gradient_checkpointing=True),
    }
    with tempfile.TemporaryDirectory() as folder:
        found = {name: _in_a_process(entrant, folder) for name, entrant in entrants.items()}
    print("| | peak, MiB | of TRL's | seconds a step | loss |\n" + "|---" * 5 + "|")
    for name, each in found.items():
        share, seconds = each.peak_mib / found["TRL"].peak_mib, each.times[-1] - each.times[-2]
        print(f"| {name} | {each.peak_mib:,.0f} | {share:.2f} | {seconds:.1f} | {each.loss / each.tokens:.6f} |")


def _write_instructions(path: Path) -> None:
    """A docstring of Python's own library is the prompt, and its function's code the answer."""
    records = []
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (about := ast.get_docstring(node)) and node.body[1:]:
                node.body = node.body[1:]
                if len(about) + len(code := ast.unparse(node)) < 1400:
                    records.append({"prompt": about, "answer": code})
    chosen = records[:: len(records) // EXAMPLES][:EXAMPLES]
    path.write_text("".join(json.dumps(record) + "\n" for record in chosen))


def _examples() -> Instructions:
    return Instructions("pairs.jsonl", "all", TOKENIZER, CONTEXT)


def _windows_a_step() -> int:
    """As many as hold the tokens of one batch of examples."""
    return round(BATCH * _examples().lengths.mean() / CONTEXT)


def _runner_speed(*overrides: str, layers: int = 6) -> Tally:
    size = _windows_a_step() if "data.pack=true" in overrides else BATCH
    data = ["data=instructions", "data.path=pairs.jsonl", f"data.tokenizer={TOKENIZER}", f"data.context={CONTEXT}"]
    data += ["data.val=null", "data.train.split=all", f"loader.batch_size={size}", "task.chunked=true"]
    return with_runner(llama(49_152, layers), [*data, *overrides])


def _trl_speed(**settings: Any) -> Tally:
    size = _windows_a_step() if settings.get("packing") else BATCH
    length = None if settings.get("padding_free") else CONTEXT + 1
    return with_trl(llama(49_152, 6), _examples(), per_device_train_batch_size=size, max_length=length, **settings)


def instructions(repeats: int) -> None:
    """One epoch. Equal losses show that a setting keeps the examples apart."""
    entrants = {
        "runner, padded": _runner_speed,
        "runner, sampler=by_length": partial(_runner_speed, "sampler=by_length"),
        "runner, data.pack=true": partial(_runner_speed, "data.pack=true"),
        "TRL, padded": _trl_speed,
        "TRL, grouped by length": partial(_trl_speed, train_sampling_strategy="group_by_length"),
        "TRL, padding_free": partial(_trl_speed, padding_free=True),
        "TRL, packing": partial(_trl_speed, packing=True),
    }
    with tempfile.TemporaryDirectory() as folder:
        _write_instructions(Path(folder, "pairs.jsonl"))
        rounds = [
            {name: _in_a_process(each, folder) for name, each in entrants.items()} for _ in range(min(repeats, 3))
        ]
    speeds = {name: [each[name].speed for each in rounds] for name in entrants}
    best = max(statistics.median(found) for name, found in speeds.items() if name.startswith("TRL"))
    print("| | scored tokens a second | range | of TRL's best | scored tokens | loss |\n" + "|---" * 6 + "|")
    for name, found in speeds.items():
        middle, first = statistics.median(found), rounds[0][name]
        speed = f"{middle:,.0f} | {min(found):,.0f} to {max(found):,.0f} | {middle / best:.2f}"
        print(f"| {name} | {speed} | {first.tokens:,} | {first.loss / first.tokens:.6f} |")


def packing(_: int) -> None:
    """Where an epoch's time goes. Padding never reaches a chunked head, so packing can only shorten the rest."""
    print("| layers | | seconds in the head | in the rest | packed against padded |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        _write_instructions(Path(folder, "pairs.jsonl"))
        for layers in (6, 24):
            entrants = [partial(_runner_speed, f"data.pack={pack}", layers=layers) for pack in ("false", "true")]
            with ThreadPoolExecutor(2) as threads:  # At once, so that both see the machine at the same speed.
                padded, packed = threads.map(partial(_in_a_process, folder=folder), entrants)
            for name, each in (("padded", padded), ("packed", packed)):
                rest, ratio = each.times[-1] - each.times[0] - each.in_the_head, each.speed / padded.speed
                print(f"| {layers} | {name} | {each.in_the_head:.1f} | {rest:.1f} | {ratio:.2f} |", flush=True)


def _in_a_process(entrant: Callable[[], Tally], folder: str) -> Tally:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, entrant, folder).result()


def _measured(entrant: Callable[[], Tally], folder: str) -> Tally:
    os.chdir(folder)
    torch.set_num_threads(1)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        tally = entrant()
    tally.peak_mib = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    return tally

"""Each contender trains the workload, and returns its steps a second and its final score."""

import json
import logging
import multiprocessing
import tempfile
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from benchmarks.workload import Batch, Stopwatch, Workload
from runner.cli import main

Result = tuple[float, float]


def runner(work: Workload, *overrides: str) -> Result:
    with tempfile.TemporaryDirectory() as run:
        if code := main([*work.overrides(), *overrides, f"hydra.run.dir={run}"]):
            raise RuntimeError(f"runner exited with {code}")
        metrics = json.loads(Path(run, "run.json").read_text())["metrics"]
        return float(Path(run, "rate").read_text()), metrics[work.score_name]


def runner_compiled(work: Workload) -> Result:
    return runner(work, "trainer.compile=true")


def runner_accumulating(work: Workload) -> Result:
    return runner(work, "trainer.accumulate=2")


def runner_sliced(work: Workload) -> Result:
    return runner(work, "trainer.slices=4")


def tutorial(work: Workload) -> Result:
    model, loader, watch = _parts(work)
    optimizer, total = work.optimizer(model.to(work.device)), 0.0
    while True:
        for batch in loader:
            optimizer.zero_grad()
            loss = work.loss(model, [tensor.to(work.device) for tensor in batch])
            loss.backward()
            optimizer.step()
            total += loss.item()
            if watch.tick():
                return watch.rate, work.score(model)


def tuned(work: Workload, compiled: bool = False) -> Result:
    """The workload's quickest batches, a fused optimizer, channels-last and no logging; with DDP on several ranks."""
    if work.ranks == 1:
        return tuned_loop(work, work.batches(torch.device(work.device), 0), compiled)

    def rank(number: int, file: str) -> Result:
        torch.set_num_threads(1)  # After a fork, or autograd's threads would race to make torch's thread pool again.
        device = torch.device("cpu")
        if work.device == "cuda":
            torch.cuda.set_device(device := torch.device("cuda", number))
        backend = "nccl" if work.device == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{file}", rank=number, world_size=work.ranks)
        result = tuned_loop(work, work.batches(device, number), compiled)
        dist.destroy_process_group()
        return result

    with tempfile.TemporaryDirectory() as scratch:
        fork = multiprocessing.get_context("fork")
        others = [fork.Process(target=rank, args=(number, f"{scratch}/store")) for number in range(1, work.ranks)]
        for other in others:
            other.start()
        result = rank(0, f"{scratch}/store")
        for other in others:
            other.join()
    return result


def tuned_compiled(work: Workload) -> Result:
    return tuned(work, compiled=True)


def tuned_loop(work: Workload, batches: Iterable[Batch], compiled: bool = False) -> Result:
    torch.backends.cudnn.benchmark = True
    model, watch = work.model().to(work.device, memory_format=torch.channels_last), work.stopwatch()
    forward: Any = torch.nn.parallel.DistributedDataParallel(model) if work.ranks > 1 else model
    forward = torch.compile(forward) if compiled else forward
    optimizer, precision = work.optimizer(model, fused=True), work.precision() if work.bf16 else nullcontext()
    for batch in batches:
        optimizer.zero_grad()
        with precision:
            loss = work.loss(forward, batch)
        loss.backward()
        optimizer.step()
        if watch.tick():
            break
    return watch.rate, work.score(model)


def lightning(work: Workload) -> Result:
    import lightning as L

    model, loader, watch = _parts(work)

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> torch.Tensor:
            loss = work.loss(self.model, batch)
            self.log("loss", loss)
            return loss

        def train_dataloader(self) -> DataLoader[Any]:
            return DataLoader(loader.dataset, work.batch // work.ranks, shuffle=True) if work.ranks > 1 else loader

        def on_train_batch_end(self, *_: Any) -> None:
            watch.tick()

        def on_train_end(self) -> None:
            if self.trainer.is_global_zero:  # On several ranks this is another process.
                Path(scratch, "result").write_text(json.dumps([watch.rate, work.score(self.model)]))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer(model)

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        trainer = L.Trainer(
            max_steps=work.steps,
            accelerator=work.device,
            devices=work.ranks,
            strategy="ddp_fork" if work.ranks > 1 else "auto",
            precision="bf16-mixed" if work.bf16 else "32-true",
            default_root_dir=scratch,
            enable_progress_bar=False,
            enable_checkpointing=False,
        )
        trainer.fit(Module())
        return tuple(json.loads(Path(scratch, "result").read_text()))


def transformers_trainer(work: Workload) -> Result:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    model, loader, watch = _parts(work)

    class Module(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": work.loss(self.model, [inputs, labels])}

    class Tick(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            watch.tick()

    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=work.steps,
            per_device_train_batch_size=work.batch,
            dataloader_drop_last=True,
            max_grad_norm=0,  # The others don't clip either.
            lr_scheduler_type="constant",
            use_cpu=work.device == "cpu",
            bf16=work.bf16,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # It would take them all.
        module = Module().to(work.device)
        Trainer(
            module,
            arguments,
            lambda items: dict(zip(("inputs", "labels"), loader.collate_fn(items), strict=True)),
            loader.dataset,
            callbacks=[Tick()],
            optimizers=(work.optimizer(module, fused=True), None),  # Its own default is fused too.
        ).train()
    return watch.rate, work.score(model)


def accelerate(work: Workload) -> Result:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=work.device == "cpu")
    model, loader, watch = _parts(work)
    model, optimizer, loader = accelerator.prepare(model, work.optimizer(model), loader)
    while True:
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(work.loss(model, batch))
            optimizer.step()
            if watch.tick():
                return watch.rate, work.score(model)


def ignite(work: Workload) -> Result:
    from ignite.engine import Events, create_supervised_trainer

    model, loader, watch = _parts(work)
    optimizer = work.optimizer(model.to(work.device))
    trainer = create_supervised_trainer(model, optimizer, torch.nn.functional.cross_entropy, work.device)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: watch.tick() and trainer.terminate())
    trainer.run(loader, max_epochs=work.steps)
    return watch.rate, work.score(model)


def _parts(work: Workload) -> tuple[torch.nn.Module, DataLoader[Any], Stopwatch]:
    return work.model(), work.loader(), work.stopwatch()

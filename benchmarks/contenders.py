"""Each contender trains the workload, and returns its steps a second and its final accuracy."""

import json
import logging
import multiprocessing
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.workload import BATCH, Stopwatch, Workload, accuracy
from runner.cli import main

Result = tuple[float, float]


def runner(work: Workload, *overrides: str) -> Result:
    watch = f"callbacks.watch={{_target_:benchmarks.workload.Stopwatch,steps:{work.steps},warm_up:{work.warm_up}}}"
    with tempfile.TemporaryDirectory() as run:
        if code := main([*work.overrides(), *overrides, watch, f"hydra.run.dir={run}"]):
            raise RuntimeError(f"runner exited with {code}")
        metrics = json.loads(Path(run, "run.json").read_text())["metrics"]
        return float(Path(run, "rate").read_text()), metrics["val/accuracy"]


def runner_compiled(work: Workload) -> Result:
    return runner(work, "trainer.compile=true")


def runner_accumulating(work: Workload) -> Result:
    return runner(work, "trainer.accumulate=2")


def runner_sliced(work: Workload) -> Result:
    return runner(work, "trainer.slices=4")


def tutorial(work: Workload) -> Result:
    model, loader, watch = _parts(work)
    optimizer, total = work.optimizer(model), 0.0
    while True:
        for images, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            total += loss.item()
            if watch.tick():
                return watch.rate, accuracy(model)


def tuned(work: Workload, rank: int = 0) -> Result:
    """Batch indexing, a fused optimizer, channels-last and no logging; with DDP on several ranks."""
    model, watch = work.model().to(memory_format=torch.channels_last), Stopwatch(work.steps, work.warm_up)
    images, labels = work.data().tensors
    forward = torch.nn.parallel.DistributedDataParallel(model) if work.ranks > 1 else model
    optimizer = work.optimizer(model, fused=True)
    while True:
        order = torch.randperm(len(labels))[: len(labels) // BATCH * BATCH]
        for indices in order.view(-1, work.ranks, BATCH // work.ranks)[:, rank]:
            optimizer.zero_grad()
            F.cross_entropy(forward(images.index_select(0, indices)), labels[indices]).backward()
            optimizer.step()
            if watch.tick():
                return watch.rate, accuracy(model)


def tuned_ddp(work: Workload) -> Result:
    def rank(number: int, file: str) -> Result:
        dist.init_process_group("gloo", f"file://{file}", rank=number, world_size=work.ranks)
        result = tuned(work, number)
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


def lightning(work: Workload) -> Result:
    import lightning as L

    model, loader, watch = _parts(work)

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> torch.Tensor:
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            watch.tick()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer(model)

    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        trainer = L.Trainer(
            max_steps=work.steps, accelerator="cpu", default_root_dir=scratch, enable_progress_bar=False
        )
        trainer.fit(Module(), loader)
    return watch.rate, accuracy(model)


def accelerate(work: Workload) -> Result:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, loader, watch = _parts(work)
    model, optimizer, loader = accelerator.prepare(model, work.optimizer(model), loader)
    while True:
        for images, labels in loader:
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model(images), labels))
            optimizer.step()
            if watch.tick():
                return watch.rate, accuracy(model)


def ignite(work: Workload) -> Result:
    from ignite.engine import Events, create_supervised_trainer

    model, loader, watch = _parts(work)
    trainer = create_supervised_trainer(model, work.optimizer(model), F.cross_entropy)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: watch.tick() and trainer.terminate())
    trainer.run(loader, max_epochs=work.steps)
    return watch.rate, accuracy(model)


def _parts(work: Workload) -> tuple[torch.nn.Module, DataLoader[Any], Stopwatch]:
    return (
        work.model(),
        DataLoader(work.data(), BATCH, shuffle=True, drop_last=True),
        Stopwatch(work.steps, work.warm_up),
    )

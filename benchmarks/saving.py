"""How long a save of 200M parameters and AdamW's state holds up training, beside one copy of that state."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.workload import now
from runner.checkpoint.saving import Checkpoints
from runner.config.settings import CheckpointSettings
from runner.optim.optimizer import OptimizerState
from runner.parallel.group import Group
from runner.store.run_dir import RunDir


def saving(repeats: int, device: str = "cpu") -> None:
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(48))).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        model(torch.ones(16, 2048, device=device)).sum().backward()
        optimizer.step()

    step()
    state = [p.detach() for p in model.parameters()] + [t for each in optimizer.state.values() for t in each.values()]
    kept = [torch.zeros_like(tensor, device="cpu", pin_memory=tensor.is_cuda) for tensor in state]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        parts = {"optimizer": OptimizerState(optimizer, model)}
        group, settings = Group(device=torch.device(device)), CheckpointSettings(keep=1)
        checkpoints = Checkpoints(RunDir(Path(scratch)), settings, group, model, parts)
        for _ in range(min(repeats, 5) + 1):
            row = [_seconds(step), _seconds(lambda: [tensor.to("cpu", copy=True) for tensor in state])]
            row.append(_seconds(lambda: [to.copy_(tensor) for to, tensor in zip(kept, state, strict=True)]))
            row += [_seconds(lambda: checkpoints.save(1, True, False, lambda: None)), _seconds(step)]
            checkpoints.wait()
            time.sleep(1)
            rows.append(row)
        checkpoints.close()
    names = ["A step", "A copy into new memory", "A copy into kept memory", "A save", "A step while it is written"]
    print(f"| | seconds |\n|---|---|\n| The first save | {rows[0][3]:.2f} |")
    for name, found in zip(names, zip(*rows[1:], strict=True), strict=True):
        print(f"| {name} | {statistics.median(found):.2f} |")


def _seconds(work: Callable[[], object]) -> float:
    began = now()
    result = work()  # Freeing it is not timed.
    seconds = now() - began
    del result
    return seconds

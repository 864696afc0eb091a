import json
from pathlib import Path

import pytest


@pytest.fixture
def store():
    """Write a run directory with the given validation accuracies."""

    def write(folder, accuracies, status="finished", error=None, seed=0, optimizer="sgd", **model):
        directory = Path("runs", folder)
        directory.mkdir(parents=True)
        metrics = [{"val/accuracy": value, "val/loss": 1 - value} for value in accuracies]
        content = {
            "format": 1,
            "status": status,
            "error": error,
            "metrics": metrics[-1],
            "best": {"value": max(accuracies), "step": 1},
            "monitor": {"metric": "val/accuracy", "mode": "max"},
            "config": {"seed": seed, "model": model, "optimizer": {"_target_": optimizer}, "data": {"seed": seed}},
            "links": {"data.seed": "${seed}"},
            "choices": {"optimizer": optimizer},
            "overrides": [],
            "total_steps": len(accuracies),
            "stages": [[0, 10, 90], [1, 100, 0]],
        }
        (directory / "run.json").write_text(json.dumps(content))
        lines = [json.dumps({"iter": step, "loss": 1.0, "lr": 0.1, **row}) for step, row in enumerate(metrics)]
        (directory / "metrics.jsonl").write_text("\n".join(lines) + "\n")

    return write

"""A run's own weights files: writing those for inference, and reading them back."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner.checkpoint.best_files import file_of
from runner.checkpoint.changes import Base, Changes
from runner.checkpoint.files import Damaged, newest_checkpoint, read_checkpoint
from runner.checkpoint.shards.lazy_tensor import OpenFile, bytes_of, is_large
from runner.checkpoint.shards.single_files import header_for, is_same_file, lazy_safetensors
from runner.errors import ConfigError
from runner.store.run_dir import RunDir
from runner.system.devices import device_of
from runner.system.files import atomic
from runner.system.internals import buffer_slots
from runner.tasks.target_scaling import TargetScaling
from runner.tensors.sharded import is_sharded, whole

log = logging.getLogger(__name__)
Weights = dict[str, Tensor]


def folded(weights: Mapping[str, Any], folds: Sequence[TargetScaling]) -> Weights:
    tensors = {name: value for name, value in weights.items() if torch.is_tensor(value)}
    for fold in folds:
        tensors = fold.apply(tensors)
    return tensors


def write_weights(
    path: Path,
    weights: Mapping[str, Any],
    folds: Sequence[TargetScaling] = (),
    base: Base | None = None,
    leader: bool = True,
) -> None:
    """A tensor at a time. If any is sharded, every rank must call this, and the `leader` writes."""
    to_fold = {f"{fold.layer}.{name}".lstrip(".") for fold in folds for name in ("weight", "bias")}
    tensors = folded({k: _on_host(v) if k in to_fold else v for k, v in weights.items()}, folds)
    # One entry only: several are written in random order, and equal runs should give equal files.
    described = [{key: value for key, value in asdict(fold).items() if value is not None} for fold in folds]
    metadata = {"folds": json.dumps(described)} if folds else {"format": "pt"}
    if base:
        metadata = {"changes": json.dumps({"base": asdict(base), "folds": described})}
    header, order = header_for(tensors, metadata)
    if not leader:
        for name in order:
            if is_sharded(tensors[name]):
                whole(tensors[name].detach())
        return
    with atomic(path) as temporary, temporary.open("wb") as file:
        file.write(header)
        for name in order:
            file.write(bytes_of(_on_host(tensors[name])))


def _on_host(tensor: Tensor) -> Tensor:
    return whole(tensor.detach()).cpu().resolve_conj().resolve_neg().contiguous()


def checkpoint_weights(content: Mapping[str, Any]) -> Weights:
    """A checkpoint's weights as they were validated: the moving average where it has one."""
    weights = {**content["model"], **content["state"].get("ema", {})}
    return Changes(weights, Base.read(content["base"])) if "base" in content else weights


def no_best_weights(run: RunDir) -> ConfigError:
    record = run.read()
    if best := record["best"]:
        return ConfigError(
            f"{run.best} has been deleted or moved. The run saved it after {best['step']} steps. "
            "Put it back, or leave out --best to use the final weights."
        )
    is_validated = any(name.startswith("val/") for name in record["metrics"])
    why = "none was kept from its validations" if is_validated else "it has not been validated"
    return ConfigError(f"{run.path} has no best checkpoint: {why}. Leave out --best to use the final weights.")


def run_weights(run: RunDir, best: bool = False) -> Weights:
    return weights_and_step(run, best)[0]


def weights_and_step(run: RunDir, best: bool = False, checkpoint: Path | None = None) -> tuple[Weights, int]:
    """The final or the `best` weights, or those of a `checkpoint`, with the number of updates that they have had."""
    record = run.read()
    if best:
        if not run.best.exists():
            raise no_best_weights(run)
        # After a kill, best.pt may be one that run.json has not heard of.
        checkpoint = (file_of(run, named["step"]) if (named := record["best"]) else None) or run.best
    if checkpoint:
        chosen = read_checkpoint(checkpoint)
        return checkpoint_weights(chosen), chosen["step"]
    if record["status"] == "finished" and run.weights.exists():
        return read_safetensors(run.weights), record["step"]
    content = _cleaned_weights(run) if run.cleaned.exists() else newest_checkpoint(run)[0]
    if content is None:
        raise ConfigError(f"{run.path} has neither final weights nor a readable checkpoint. Resume it first.")
    log.warning(f"{run.path} has no final weights: using its checkpoint of step {content['step']}.")
    return checkpoint_weights(content), content["step"]


def _cleaned_weights(run: RunDir) -> dict[str, Any]:
    """The last weights of a pruned run. `runner clean` does not store them again if they are the best ones."""
    if (content := read_checkpoint(run.cleaned))["has_weights"]:
        return content
    if path := file_of(run, content["step"]):
        return read_checkpoint(path)
    raise ConfigError(f"{run.path} has no final weights.{run.cleaning_note()}")


def read_safetensors(path: Path) -> Weights:
    opened = OpenFile(path) if is_large(path.stat().st_size) else None
    try:
        with safe_open(path, "pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise Damaged(f"{path} is damaged ({error}).") from error
    if opened and is_same_file(opened, path):
        weights = lazy_safetensors(opened, weights)
    changes = json.loads(metadata["changes"]) if metadata.get("changes", "").startswith('{"base":') else None
    for fold in changes["folds"] if changes else json.loads(metadata.get("folds", "[]")):
        weights = TargetScaling(**fold).undo(weights)
    return Changes(weights, Base.read(changes["base"])) if changes else weights


def size_empty_buffers(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """A buffer that begins as None or empty gets its size in training. Give it that, so that `weights` can load."""
    for prefix, layer in model.named_modules():
        for name, buffer in buffer_slots(layer)[0].items():
            saved = weights.get(f"{prefix}.{name}".lstrip("."))
            if (buffer is None or not (is_lazy(buffer) or buffer.numel())) and isinstance(saved, torch.Tensor):
                setattr(layer, name, torch.empty(saved.shape, dtype=saved.dtype, device=device_of(model)))

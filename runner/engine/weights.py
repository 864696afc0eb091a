"""Weights files: writing those for inference, and reading weights from wherever users have them."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from runner.engine.best_files import file_of
from runner.engine.checkpoint_files import Damaged, newest_checkpoint, read_tensors
from runner.errors import ConfigError
from runner.files import atomic
from runner.run_dir import RunDir, check_format
from runner.tasks.fold import Fold

log = logging.getLogger(__name__)
Weights = dict[str, Tensor]


def folded(weights: Mapping[str, Any], folds: Sequence[Fold]) -> Weights:
    tensors = {name: value for name, value in weights.items() if torch.is_tensor(value)}
    for fold in folds:
        tensors = fold.apply(tensors)
    return tensors


def write_weights(path: Path, weights: Mapping[str, Any], folds: Sequence[Fold] = ()) -> None:
    # Copies, because the format refuses tied weights and strides.
    tensors = {k: v.clone(memory_format=torch.contiguous_format) for k, v in folded(weights, folds).items()}
    # One entry only: several are written in random order, and equal runs should give equal files.
    metadata = {"folds": json.dumps([asdict(fold) for fold in folds])} if folds else {"format": "pt"}
    with atomic(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            save_file(tensors, temporary, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        os.chmod(temporary, mode)  # safetensors leaves it readable by its owner alone.


def checkpoint_weights(content: Mapping[str, Any]) -> Weights:
    """A checkpoint's weights as they were validated: the moving average where it has one."""
    return {**content["model"], **content["state"].get("ema", {})}


def run_weights(run: RunDir, best: bool = False) -> Weights:
    if best:
        if not run.best.exists():
            raise ConfigError(f"{run.best} does not exist: the run has not been validated. Leave out --best.")
        # After a kill, best.pt may be one that run.json has not heard of.
        named = run.read()["best"]
        return read_weights((file_of(run, named["step"]) if named else None) or run.best)
    if run.read()["status"] == "finished" and run.weights.exists():
        return read_weights(run.weights)
    content, _ = newest_checkpoint(run)
    if content is None:
        raise ConfigError(f"{run.path} has neither final weights nor a checkpoint that reads. Resume it first.")
    log.warning(f"{run.path} has no final weights: using its checkpoint of step {content['step']}.")
    return checkpoint_weights(content)


def read_weights(path: Path) -> Weights:
    """The weights in a run directory or a file, as training holds them (not folded)."""
    if path.is_dir():
        return run_weights(RunDir(path))
    if not path.exists():
        raise ConfigError(f"{path.absolute()} does not exist.")
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{" or path.suffix == ".safetensors":
            return _read_safetensors(path)
    content = read_tensors(path)
    if isinstance(content, Mapping) and {"format", "step"} <= content.keys():
        check_format(content["format"], path)
        if {"model", "state"} <= content.keys():
            return checkpoint_weights(content)
    if isinstance(content, Mapping):
        holders = (content.get(key) for key in ("state_dict", "model", "model_state_dict"))
        content = next((holder for holder in holders if isinstance(holder, Mapping)), content)
        if weights := {str(name): value for name, value in content.items() if torch.is_tensor(value)}:
            return weights
    raise ConfigError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")


def initialise(model: nn.Module, source: str) -> None:
    """Load what fits from `source`, and report the rest."""
    try:
        found = read_weights(Path(source).expanduser())
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from error
    own = {name: value for name, value in model.state_dict().items() if torch.is_tensor(value)}
    weights = {_unwrapped(name, own): value for name, value in found.items()}
    fitting = {name: value for name, value in weights.items() if name in own and value.shape == own[name].shape}
    if not any(value.is_floating_point() for value in fitting.values()):
        raise ConfigError(
            f"init_from: no weight in {source} has the name and shape of one in {type(model).__name__}.\n"
            f"The file has {_some(weights)}; the model has {_some(own)}."
        )
    model.load_state_dict(fitting, strict=False)
    log.info(f"init_from: loaded {len(fitting)} of the model's {len(own)} tensors from {source}")
    reshaped = [
        f"{name} {tuple(weights[name].shape)} -> {tuple(own[name].shape)}"
        for name in own
        if name in weights and name not in fitting
    ]
    for what, names in (
        ("of another shape, left as initialised", reshaped),
        ("missing from the file, left as initialised", [name for name in own if name not in weights]),
        ("not in the model, unused", [name for name in weights if name not in own]),
    ):
        if names:
            log.info(f"init_from: {len(names)} {what}: {_some(names, 10)}")


def _read_safetensors(path: Path) -> Weights:
    try:
        with safe_open(path, "pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            folds = json.loads((file.metadata() or {}).get("folds", "[]"))
    except SafetensorError as error:
        raise Damaged(f"{path} is damaged ({error}).") from error
    for fold in folds:
        weights = Fold(**fold).undo(weights)
    return weights


def _unwrapped(name: str, own: Weights) -> str:
    """`name` without what DDP and torch.compile add, unless the model really has such a child."""
    parts = [part for part in name.split(".") if part != "_orig_mod"]
    while ".".join(parts) not in own and parts[0] == "module" and len(parts) > 1:
        del parts[0]
    return name if name in own else ".".join(parts)


def _some(names: Any, most: int = 3) -> str:
    return ", ".join(list(names)[:most]) + (", ..." if len(names) > most else "")

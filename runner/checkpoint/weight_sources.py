"""Reading weights from wherever users have them, other programs' checkpoints included."""

import logging
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.files import Damaged, as_checkpoint, read_tensors
from runner.checkpoint.weights import Weights, checkpoint_weights, read_safetensors, run_weights
from runner.errors import ConfigError
from runner.store.run_dir import RunDir, check_format

log = logging.getLogger(__name__)
_HOLDERS = ("state_dict", "model", "model_state_dict")
_ADVICE = "torch.save(model.state_dict(), path)"


def read_weights(path: Path) -> Weights:
    """The weights in a run directory or a file, as training holds them (not folded).

    Those of a sharded checkpoint or a large file are `LazyTensor`: each use reads one, or the rows that it asks for.
    """
    if any(folder.parts[-2:] == ("checkpoints", "shards") for folder in path.absolute().parents[:2]):
        raise ConfigError(f"{path} is a part of a sharded checkpoint. Name its .pt file in checkpoints/.")
    if path.is_dir():
        return run_weights(RunDir(path))
    if not path.exists():
        raise ConfigError(f"{path.absolute()} does not exist.")
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{" or path.suffix == ".safetensors":
            return read_safetensors(path)
    unsafe = _unsafe_names(path)
    # torch's restricted unpickler still does the reading. It imports and calls none of what these names stand for.
    with torch.serialization.safe_globals([(_Array if n.startswith("numpy.") else _Object, n) for n in unsafe]):
        content = read_tensors(path, lazily=lambda place: True)
    if isinstance(content, Mapping) and {"format", "step"} <= content.keys():
        check_format(content["format"], path)
        if {"model", "state"} <= content.keys():
            return checkpoint_weights(as_checkpoint(path, content))
    if isinstance(content, Mapping):
        holder = next((content[key] for key in _HOLDERS if isinstance(content.get(key), Mapping)), content)
        if weights := OrderedDict((str(name), value) for name, value in holder.items() if torch.is_tensor(value)):
            vars(weights)["_metadata"] = getattr(holder, "_metadata", {})  # the versions of its layers
            if "state_dict_ema" in content:
                log.info(
                    f"{path}: using state_dict, not state_dict_ema. To use state_dict_ema, save it as a file of its "
                    "own."
                )
            return weights
    if unsafe:
        raise Damaged(
            f"{path} holds no state dict, but objects ({', '.join(unsafe[:3])}), and loading those could run code. "
            f"Save the weights alone: {_ADVICE}."
        )
    raise ConfigError(f"{path} holds no state dict. Save one with {_ADVICE}.")


def _unsafe_names(path: Path) -> list[str]:
    """The classes and functions that a file names, as its hyper-parameters do. Nothing is unpickled to find them."""
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)) if zipfile.is_zipfile(path) else []
    except Exception:  # Reading it says what is wrong.
        return []


class _Object:
    """Stands in for any class or function. Only an OrderedDict may be given both items and attributes."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _Array:
    """Stands in for NumPy's types, whose state is a tuple."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass

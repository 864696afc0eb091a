"""What the built-in tasks ask of data and models alike."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from runner.errors import ConfigError


def require_task(facts: Mapping[str, Any], name: str) -> None:
    """Refuse data that says it is for another task."""
    if (meant := facts.get("task")) not in (None, name):
        raise ConfigError(f"task: this data is for task={meant}, not {name}. Choose that, with a model for it.")


def logits_of(output: Any) -> Tensor:
    """A model's output, or its `logits`, as Hugging Face models return them."""
    return output if isinstance(output, Tensor) else output.logits

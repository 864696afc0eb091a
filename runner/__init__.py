"""A Hydra-composed experiment runner for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from runner import moved

if TYPE_CHECKING:
    from runner.engine.protocols import Output
    from runner.layer_summary import summary
    from runner.stats.smoothing import SmoothedValue

__all__ = ["Output", "SmoothedValue", "summary"]
__version__ = "0.1.0"

_HOMES = {
    "Output": "runner.engine.protocols",
    "SmoothedValue": "runner.stats.smoothing",
    "summary": "runner.layer_summary",
}

moved.install()


def __getattr__(name: str) -> Any:
    # Late, so that commands which need no torch do not wait for it.
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

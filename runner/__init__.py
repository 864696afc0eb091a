"""A Hydra-composed experiment runner for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from runner.compat.importer import install
from runner.errors import ConfigError, RunError
from runner.system.version import VERSION

if TYPE_CHECKING:
    from runner.api import average, load, resume, train
    from runner.api.audit import check, diff, replay, verify
    from runner.api.result import Result
    from runner.engine.run import Run
    from runner.introspection.layer_summary import summary
    from runner.protocols import Output
    from runner.stats.smoothing import SmoothedValue

__all__ = [
    "ConfigError",
    "Output",
    "Result",
    "Run",
    "RunError",
    "SmoothedValue",
    "average",
    "check",
    "diff",
    "load",
    "replay",
    "resume",
    "summary",
    "train",
    "verify",
]
__version__ = VERSION

_HOMES = {
    **dict.fromkeys(("average", "load", "resume", "train"), "runner.api"),
    **dict.fromkeys(("check", "diff", "replay", "verify"), "runner.api.audit"),
    "Output": "runner.protocols",
    "Result": "runner.api.result",
    "Run": "runner.engine.run",
    "SmoothedValue": "runner.stats.smoothing",
    "summary": "runner.introspection.layer_summary",
}

install()


def __getattr__(name: str) -> Any:
    # Late, so that commands which need no torch do not wait for it.
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

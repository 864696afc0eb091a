"""Loads ../shared/device/stand_in.py, an accelerator that needs no hardware.

`import torch` calls `load` in every process that has SITE on its path, because the entry point there names it as a
back end. That is how commands, ranks and workers get the stand-in. So this module must not import torch.
"""

import os
import sys
from pathlib import Path
from types import ModuleType

FILE = Path(__file__).parents[4] / "shared/device/stand_in.py"
SITE = Path(__file__).with_name("site")
COUNT = "STAND_IN_DEVICES"


def count():
    """One, unless a test asks for more: `launcher.nproc=auto` would start a rank for each."""
    return int(os.environ.get(COUNT, 1))


def load():
    """The file as the module `stand_in`, with this folder's additions. A process can register the device only once."""
    if "stand_in" not in sys.modules:
        from torch.utils._device import _device_constructors

        # The file replaces `torch.tensor`. `with torch.device(...)` must have cached the original by then.
        _device_constructors()
        module = sys.modules["stand_in"] = ModuleType("stand_in")
        exec(compile(FILE.read_text(), FILE, "exec"), vars(module))  # An import would write __pycache__ beside it.
        from tests.support.stand_in import autocast, compiling, ranks

        autocast.install()
        compiling.install(module)
        ranks.install(module)
    return sys.modules["stand_in"]

"""Loads ../shared/device/stand_in.py, an accelerator that needs no hardware.

`import torch` calls `load` in every process that has SITE on its path, because the entry point there names it as a
back end. That is how commands, ranks and workers get the stand-in. So this module must not import torch.
"""

import sys
from pathlib import Path
from types import ModuleType

FILE = Path(__file__).parents[4] / "shared/device/stand_in.py"
SITE = Path(__file__).with_name("site")


def load():
    """The file as the module `stand_in`. A process can register the device only once."""
    if "stand_in" not in sys.modules:
        module = sys.modules["stand_in"] = ModuleType("stand_in")
        exec(compile(FILE.read_text(), FILE, "exec"), vars(module))  # An import would write __pycache__ beside it.
    return sys.modules["stand_in"]

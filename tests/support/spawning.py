"""The command as on macOS, where no process is forked."""

import sys

from runner.loader import multi_epoch
from runner.system import processes
from tests.support.processes import _child


def child_without_fork(*arguments):
    multi_epoch.START_METHOD, allow_fork = "spawn", processes.allow_fork
    for name, module in list(sys.modules.items()):
        if name.startswith("runner.") and vars(module).get("allow_fork") is allow_fork:
            module.allow_fork = lambda: None
    _child(*arguments)

"""Errors name the command line's flags. A caller in Python gets the arguments that do the same."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from runner.errors import ConfigError, RunError

_ARGUMENTS = {
    "--accept-data": "accept_data=True",
    "--best": "best=True",
    "--current-code": 'code="current"',
    "--stored-code": 'code="stored"',
    "--data FILE": "dataset=FILE",
    "--data PATH": "dataset=PATH",
    "--data": "dataset=",
    "--batches": "batches",
    "--last": "last",
    "--masks": "masks=",
    "--probabilities": "probabilities=True",
    "--split": "split=",
}
# A command in backticks is matched so that it stays as it is. So does a flag's name inside a path.
_FLAG = re.compile(rf"`[^`\n]*`|(?<!\S)(?:{'|'.join(_ARGUMENTS)})(?![\w/-])")


@contextmanager
def python_advice() -> Iterator[None]:
    try:
        yield
    except (ConfigError, RunError) as error:
        error.args = (_FLAG.sub(lambda match: _ARGUMENTS.get(match[0], match[0]), str(error)),)
        raise

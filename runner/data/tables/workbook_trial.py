"""Trying a workbook in a process with limited memory.

The reader takes memory for the whole rectangle around a sheet's cells, and aborts its process if there is too little.
"""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from runner.errors import ConfigError

_LEAST_MIB = 512
_TIMES_THE_FILE = 200  # An ordinary workbook needs less than 50 times its size.
# It writes a line when the file is open, and one for each sheet that it is asked to load.
_TRIAL = """
import contextlib, resource, sys
sys.modules["pyarrow"] = None  # It is slow to import, and reserves much memory.
sys.path += sys.argv[3:]
import fastexcel
for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, int(sys.argv[2]) * 2**20)):
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(kind, (limit, limit))
with contextlib.suppress(fastexcel.FastExcelError):  # The parent meets this error too, and reports it.
    book = fastexcel.read_excel(sys.argv[1])
print("ok", flush=True)
for line in sys.stdin:
    with contextlib.suppress(fastexcel.FastExcelError):
        book.load_sheet(int(line), header_row=None, skip_rows=0, n_rows=1, dtypes="string")
    print("ok", flush=True)
"""


@contextlib.contextmanager
def tried(path: Path) -> Iterator[Callable[[int, str], None]]:
    """Refuses a workbook that cannot be opened within the limit. Gives a function that does so for one sheet."""
    mib = _LEAST_MIB + _TIMES_THE_FILE * path.stat().st_size // 2**20
    command, pipe = [sys.executable, "-P", "-c", _TRIAL, str(path), str(mib), *map(str, sys.path)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0) as child:
        asks, answers = child.stdin, child.stdout
        assert asks and answers

        def wait(what: str) -> None:
            if b"ok\n" not in answers:  # It reads up to that line.
                raise ConfigError(
                    f"{what} cannot be read within {mib:,} MiB of memory, the limit for a workbook of its size. "
                    "Look for a stray cell far from the table (Ctrl+End goes to the last one) and delete it, or copy "
                    "the table to a new file."
                )

        def try_sheet(index: int, title: str) -> None:
            asks.write(b"%d\n" % index)
            wait(f'{path}: the sheet "{title}"')

        try:
            wait(str(path))
            yield try_sheet
        finally:
            child.kill()

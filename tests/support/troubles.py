"""Users' code that hangs or prints, and ways to tear a file."""

import bdb
import os
import signal
import sys
import time
from pathlib import Path
from sys import stdout

from tests.support.parts import Blobs

TEARS = {
    "cut": lambda content: content[: len(content) // 2 - 3],
    "empty": lambda content: b"",
    "zeros": lambda content: bytes(len(content)),
    "garbage": lambda content: content[: len(content) // 2] + b'\xff\n"}\x01' * 9 + content[len(content) // 2 + 45 :],
}


def tear(path, how="cut"):
    Path(path).write_bytes(torn := TEARS[how](Path(path).read_bytes()))
    return torn


class Hanging(Blobs):
    """Hangs in sample `at` once the run has begun, until there is a file named `mended`."""

    def __init__(self, size, at, deaf=False, **options):
        super().__init__(size, **options)
        self.at, self.deaf = at, deaf

    def __getitem__(self, index):
        if index == self.at and any(Path().glob("*/metrics.jsonl")) and not Path("mended").exists():
            if self.deaf:  # As a call into C that never returns.
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            time.sleep(300)
        return super().__getitem__(index)


class Chatty:
    """Prints in every way. After two steps it waits for a file named `closed`."""

    def after_step(self, run):
        if run.step == 2:
            Path("waiting").touch()
            while not Path("closed").exists():
                time.sleep(0.01)
        print("step", run.step)
        print("step", run.step, file=sys.stderr)
        stdout.buffer.write(b"bytes\n")
        stdout.flush()


def in_terminal(arguments, directory, name, controlling, nohup):
    from runner.cli import entry

    os.setsid()
    os.chdir(directory)
    os.environ["TERM"] = "xterm"
    if nohup:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    descriptor = os.open(name, os.O_RDWR | (0 if controlling else os.O_NOCTTY))
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    sys.stdout.reconfigure(line_buffering=True)
    if arguments[0] == "python":
        import runner

        runner.train(*arguments[1:])
        return
    sys.argv = ["runner", *arguments]
    entry()


class Raising:
    def __init__(self, message):
        self.message = message

    def after_step(self, run):
        if run.group.rank == 1:
            raise RuntimeError(self.message)


class FirstForkDeadlocks:
    """The first process that the run forks never comes back from the fork."""

    def __init__(self):
        from runner.loader import multi_epoch

        multi_epoch._START_SECONDS = 2
        os.register_at_fork(after_in_child=self.hang_once)

    def hang_once(self):
        if not Path("hung").exists():
            Path("hung").touch()
            time.sleep(300)

    def after_step(self, run):
        pass


class Debugged(Blobs):
    """Stops in a debugger in one sample, where a person takes `seconds` to go on."""

    def __init__(self, size, seconds, **options):
        super().__init__(size, **options)
        self.seconds = seconds

    def __getitem__(self, index):
        if index == 17 and any(Path().glob("*/metrics.jsonl")) and not Path("debugged").exists():
            Path("debugged").touch()
            debugger = bdb.Bdb()
            debugger.user_line = lambda frame: (time.sleep(self.seconds), debugger.set_continue())
            debugger.set_trace()
        return super().__getitem__(index)

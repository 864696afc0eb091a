import argparse

from benchmarks import commands, fsdp, loading, loops, streams, sweeps, tables

_LOOPS = (loops.mlp, loops.cnn, loops.ddp, loops.slices, fsdp.fsdp)
_DATA = (loading.loading, tables.tables, streams.streams)
_COMMANDS = (commands.sweep, commands.checking, commands.length, sweeps.pruning, sweeps.sharing)
SUITES = {suite.__name__: suite for suite in (*_LOOPS, *_DATA, *_COMMANDS)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--repeats", type=int, default=31)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    for name in options.suites or SUITES:
        print(f"\n## {name}\n", flush=True)
        SUITES[name](options.repeats)

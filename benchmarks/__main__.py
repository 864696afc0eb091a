import argparse

from benchmarks import commands, fsdp, loading, loops, streams, tables

_SUITES = (loops.mlp, loops.cnn, loops.ddp, loading.loading, commands.sweep, commands.length, tables.tables)
SUITES = {suite.__name__: suite for suite in (*_SUITES, streams.streams, loops.slices, fsdp.fsdp)}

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

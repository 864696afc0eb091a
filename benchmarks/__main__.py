import argparse

from benchmarks import (
    commands,
    copies,
    fsdp,
    items,
    language,
    loading,
    loops,
    mirror,
    photos,
    preferences,
    records,
    samples,
    saving,
    streams,
    sweeps,
    tables,
    text,
)

_LOOPS = (loops.mlp, loops.cnn, loops.ddp, loops.slices, text.gpt, photos.finetune, saving.saving)
_INPUT = (items.items, photos.photos, photos.reduction)
ON_ANY_DEVICE = {suite.__name__: suite for suite in (*_LOOPS, *_INPUT)}
_RECORDS = (records.losses, records.replays, mirror.mirror)
_DATA = (loading.loading, tables.tables, streams.streams, copies.copies, samples.suspects, samples.rows)
_COMMANDS = (commands.sweep, commands.checking, commands.length, fsdp.fsdp)
_COMMANDS += (sweeps.pruning, sweeps.halving, sweeps.sharing)
_LANGUAGE = (language.logits, language.instructions, language.packing, preferences.dpo)
ON_THE_HOST = {suite.__name__: suite for suite in (*_DATA, *_COMMANDS, *_LANGUAGE, *_RECORDS)}

if __name__ == "__main__":
    names = ", ".join(ON_ANY_DEVICE | ON_THE_HOST)
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {names}; default: all")
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help=f"for {', '.join(ON_ANY_DEVICE)}")
    options = parser.parse_args()
    known = ON_ANY_DEVICE | (ON_THE_HOST if options.device == "cpu" else {})
    if unknown := set(options.suites) - set(known):
        parser.error(f"there is no suite {unknown.pop()!r} for {options.device}; choose from {', '.join(known)}")
    for name in options.suites or known:
        print(f"\n## {name}\n", flush=True)
        known[name](options.repeats, *([options.device] if name in ON_ANY_DEVICE else []))

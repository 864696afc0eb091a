"""`plan --multirun`: a grid's jobs, where they pause, and the steps that they share."""

import argparse
import json
from collections.abc import Iterator

from hydra.types import RunMode

from runner.config.clock import RUNGS, Rung
from runner.config.compose import composer, make_spec
from runner.config.grid import grid, read_columns, require_zipped, zipped_keys
from runner.errors import ConfigError
from runner.stats.console import logging_to_console
from runner.store.sweep_record import SharedSteps
from runner.sweep.children import check_jobs, outlines
from runner.sweep.halving import check_prunable
from runner.sweep.sharing import plan_tree, steps_saved
from runner.system.terminal import plain_table, printable


def show_sweep(options: argparse.Namespace) -> int:
    if options.names or any(override.startswith("hydra/sweeper=") for override in options.overrides):
        raise ConfigError("plan --multirun shows a grid. It takes neither --names nor a search.")
    columns = read_columns(options.overrides)
    with composer(options.config_dir, options.config_path, options.config_name) as hydra:
        whole = hydra.compose(options.overrides, RunMode.MULTIRUN)
        in_files = read_columns([f"{key}={value}" for key, value in (whole.hydra.sweeper.get("params") or {}).items()])
        combinations = grid(in_files | columns, zipped := zipped_keys(whole))
        jobs = [make_spec(composed, str(composed.hydra.run.dir)) for composed in map(hydra.compose, combinations)]
    require_zipped(jobs, zipped)
    common = set.intersection(*map(set, combinations)) if len(jobs) > 1 else set()
    labels = [job.label(o for o in each if o not in common) for each, job in zip(combinations, jobs, strict=True)]
    settings = jobs[0].settings.sweep
    with logging_to_console(to_stderr=True):
        check_jobs(jobs, [f"{number} ({label})" for number, label in enumerate(labels)], here=True)
        if settings.prune:
            check_prunable(jobs)
        found = outlines(jobs)
    if None in found:
        raise ConfigError(f"job {found.index(None)} cannot be built. `runner plan` with its overrides says why.")
    tree = plan_tree(found)
    pruned_at = [Rung(number, settings.prune_factor) for number in range(RUNGS if settings.prune else 0)]
    rungs = [
        [rung.step(each.clock, job.settings.trainer.val_every_steps) for rung in pruned_at]
        for job, each in zip(jobs, found, strict=True)
        if each
    ]
    if options.json:
        rows = [{"overrides": labels[n], **tree[n], "rungs": rungs[n]} for n in range(len(jobs))]
        print(json.dumps({"jobs": rows, "share": settings.share, "steps_saved": sum(place["step"] for place in tree)}))
        return 0
    titles = ["job", "overrides", "steps", *(f"rung {n + 1}" for n in range(len(rungs[0])))]
    print(plain_table(titles, [[n, labels[n], tree[n]["total_steps"], *rungs[n]] for n in range(len(jobs))]))
    if any(place["step"] for place in tree) and not settings.prune:
        print(printable("\n".join(["", *_branches(tree, None, 0)])))
        print(f"\n{'' if settings.share else 'With sweep.share=true: '}{steps_saved(tree)}")
    elif settings.share:
        print(f"\n{steps_saved(tree)}")
    return 0


def _branches(tree: list[SharedSteps], parent: int | None, depth: int) -> Iterator[str]:
    for number, place in sorted(enumerate(tree), key=lambda job: job[1]["step"]):
        if place["parent"] == parent:
            yield f"{'    ' * depth}job {number} trains steps {place['step']:,} to {place['total_steps'] - 1:,}"
            yield from _branches(tree, number, depth + 1)

"""`plan --multirun`: a grid's jobs, where they pause, and the steps that they share."""

import argparse
import json
from collections.abc import Iterator

from runner.config.amend import grid
from runner.config.clock import RUNGS, Rung
from runner.config.compose import composer, make_spec
from runner.config.secrets import masked_words
from runner.config.spec import RunSpec
from runner.errors import ConfigError
from runner.stats.console import logging_to_console
from runner.store.sweep_record import SharedSteps
from runner.sweep.children import check_jobs, outlines
from runner.sweep.halving import check_prunable
from runner.sweep.sharing import plan_tree, steps_saved
from runner.system.terminal import plain_table, printable


def show_sweep(options: argparse.Namespace) -> int:
    if options.names or any(override.startswith("hydra/sweeper=") for override in options.overrides):
        raise ConfigError(
            "plan --multirun shows a grid: it takes neither --names nor a search, which draws as it goes."
        )
    combinations = grid(options.overrides)
    directories = [options.config_dir] if options.config_dir else []
    with composer(directories, options.config_path, options.config_name) as hydra:
        jobs = [make_spec(composed, str(composed.hydra.run.dir)) for composed in map(hydra.compose, combinations)]
    common = set.intersection(*map(set, combinations)) if len(jobs) > 1 else set()
    labels = [
        " ".join(masked_words((word for word in each if word not in common), job.secret_values()))
        for each, job in zip(combinations, jobs, strict=True)
    ]
    settings = jobs[0].settings.sweep
    with logging_to_console(to_stderr=True):
        check_jobs(jobs, [f"{number} ({label})" for number, label in enumerate(labels)], here=True)
        if settings.prune:
            check_prunable(jobs)
        found = outlines(jobs)
    if None in found:
        raise ConfigError(f"job {found.index(None)} cannot be built. `runner plan` with its overrides says why.")
    tree = plan_tree(found)
    rungs = [
        [Rung(n, settings.prune_factor).step(each.clock, _period(job)) for n in range(RUNGS if settings.prune else 0)]
        for job, each in zip(jobs, found, strict=True)
        if each
    ]
    if options.json:
        rows = [
            {"overrides": label, **place, "rungs": own} for label, place, own in zip(labels, tree, rungs, strict=True)
        ]
        print(json.dumps({"jobs": rows, "share": settings.share, "steps_saved": sum(place["step"] for place in tree)}))
        return 0
    columns = ["job", "overrides", "steps", *(f"rung {n + 1}" for n in range(len(rungs[0])))]
    print(plain_table(columns, [[n, labels[n], tree[n]["total_steps"], *rungs[n]] for n in range(len(jobs))]))
    if any(place["step"] for place in tree) and not settings.prune:
        print(printable("\n".join(["", *_branches(tree, None, 0)])))
        print(f"\n{'' if settings.share else 'With sweep.share=true: '}{steps_saved(tree)}")
    elif settings.share:
        print(f"\n{steps_saved(tree)}")
    return 0


def _period(job: RunSpec) -> int | None:
    return job.settings.trainer.val_every_steps


def _branches(tree: list[SharedSteps], parent: int | None, depth: int) -> Iterator[str]:
    for number in sorted(
        (n for n, place in enumerate(tree) if place["parent"] == parent), key=lambda n: tree[n]["step"]
    ):
        place = tree[number]
        yield f"{'    ' * depth}job {number} trains steps {place['step']:,} to {place['total_steps'] - 1:,}"
        yield from _branches(tree, number, depth + 1)

"""Which jobs further values add to a grid. The grid is read from the overrides of the jobs that it has."""

import json
import logging
from functools import cache
from itertools import chain

from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.config.compose import opened
from runner.config.grid import axes, crossed, read_columns
from runner.config.settings import SweepSettings
from runner.config.spec import RunSpec
from runner.config.tree import ABSENT, flatten, mapped, override_key, select
from runner.errors import ConfigError, suggestion
from runner.store.run_dir import FORMAT, RunDir
from runner.sweep.directory import SweepDir

log = logging.getLogger(__name__)
Point = dict[str, str]  # for each key of the grid, a value in the form of `_canonical`


def require_grid(sweep: SweepDir, first: RunSpec) -> None:
    """Refuse a sweep whose further jobs could not be made as its first ones were."""
    run = RunDir(first.directory)
    if sweep.read()["format"] < FORMAT:
        reason = "an earlier release began it, and new jobs would get today's defaults"
    elif run.status() not in ("not started", "unreadable") and run.read().get("parent"):
        reason = "its jobs are branches, made from a checkpoint that it does not keep"
    elif not str(select(first.hydra, "sweeper._target_")).endswith(".BasicSweeper"):
        reason = "it is no grid"
    else:
        return
    raise ConfigError(
        f"{sweep.path} cannot take further values: {reason}. Run them as a new sweep. `runner compare` takes both."
    )


def further_jobs(sweep: SweepDir, jobs: list[RunSpec], values: list[str], settings: SweepSettings) -> list[list[str]]:
    """The overrides of the jobs that the grid lacks once it has `values` too."""
    given = {_name(key): texts for key, texts in read_columns(opened(values)).items()}
    typed = [{_name(text): text for text in job.overrides} for job in jobs]
    keys = list(dict.fromkeys(chain(*typed, given)))
    points = [
        {k: _value(own[k]) if k in own else _default(job, k) for k in keys}
        for job, own in zip(jobs, typed, strict=True)
    ]
    # How each value is written: as the sweep first had it, so with the same "+".
    written = {(key, _value(text)): text for own in reversed(typed) for key, text in own.items()}
    for key, texts in given.items():
        if not texts:
            raise ConfigError(f"{key}: the range has no values. Give one that has some.")
        if len({point[key] for point, own in zip(points, typed, strict=True) if key not in own}) > 1:
            raise ConfigError(f"{key} was not swept, yet differs among the jobs, so it cannot take further values.")
        prefix = next((own[key] for own in typed if key in own), texts[0]).partition("=")[0]
        written = {(key, _value(text)): f"{prefix}={text.partition('=')[2]}" for text in texts} | written
    zipped = [_name(key) for key in settings.zip]
    if missing := [key for key in zipped if key not in given and given.keys() & zipped]:
        raise ConfigError(f"sweep.zip pairs {', '.join(zipped)}. Give as many values for {', '.join(missing)} too.")

    more = axes({key: list(map(_value, texts)) for key, texts in given.items()}, [k for k in zipped if k in given])
    groups = dict.fromkeys(tuple(zipped) if key in zipped else (key,) for key in keys)
    wider = crossed([_widened(group, points, more) for group in groups])

    def without(point: Point, left_out: list[str]) -> tuple[str, ...]:
        return tuple(point[key] for key in keys if key not in left_out)

    over, known = list(settings.over), {without(point, []) for point in points}
    firsts = {without(point, over): number for number, point in reversed(list(enumerate(points)))}
    judgements = sweep.read().get("judgements", []) if settings.prune else []
    pruned = {int(name) for each in judgements for name in each["scores"] if name not in each["survivors"]}
    new = [point for point in wider if without(point, []) not in known]
    kept = [point for point in new if firsts.get(without(point, over)) not in pruned]
    if len(kept) < len(new):
        log.info(f"sweep.prune: {len(new) - len(kept)} new jobs are left out, since their settings were pruned.")
    overrides = []
    for point in kept:  # A repeat has the overrides of its setting's first job, which is how pruning knows it.
        first = firsts.get(without(point, over))
        named = [key for key in keys if first is None or key in over or key in typed[first]]
        overrides.append([written.get((key, point[key]), f"{key}={point[key]}") for key in named])
    return overrides


def _widened(keys: tuple[str, ...], points: list[Point], more: list[list[Point]]) -> list[Point]:
    """The choices that the jobs have for these keys, followed by the further ones."""
    had = list(dict.fromkeys(tuple(point[key] for key in keys) for point in points))
    added = [tuple(choice[key] for key in keys) for axis in more for choice in axis if keys[0] in choice]
    if len(had) == 1 and added and had[0] not in added:  # It may be meant as a change to the jobs that there are.
        both = " ".join(f"{key}={old},{new}" for key, old, new in zip(keys, had[0], added[0], strict=True))
        raise ConfigError(
            f"{', '.join(keys)} cannot change for a sweep: its jobs would no longer be comparable.\n"
            f"To add jobs, list the present value too, as in {both}. To change one job, resume its directory."
        )
    return [dict(zip(keys, values, strict=True)) for values in dict.fromkeys(had + added)]


def _name(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


@cache
def _value(override: str) -> str:
    return _canonical(OverridesParser.create().parse_overrides([override])[0].value())


def _default(job: RunSpec, key: str) -> str:
    """The job's value of a key that its overrides do not name."""
    value = job.choices.get(key) or select(job.config, key)
    if value is ABSENT:
        advice = suggestion(override_key(key), flatten(job.config))
        raise ConfigError(f"{key}: the sweep's jobs have no such key, so it cannot take further values. {advice}")
    return _canonical(value)


def _canonical(value: object) -> str:
    """One text for all ways to write a value, such as 1e-1 and 0.1, or 1 and 1.0."""
    whole = mapped(value, lambda _, leaf: int(leaf) if isinstance(leaf, float) and leaf.is_integer() else leaf)
    return json.dumps(whole, sort_keys=True, ensure_ascii=False, separators=(",", ":"))

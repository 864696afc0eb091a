"""`runner.replay`, and the other functions that take a run's steps again."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, Unpack

from torch.nn.parameter import is_lazy

from runner.api.advice import python_advice
from runner.api.given import GivenObjects, given_by_key
from runner.api.guest import as_guest, weights_kept
from runner.api.specs import check_given, new_spec
from runner.audit.check.check import check as run_checks
from runner.audit.check.verdict import Checks
from runner.audit.diff.search import Diff
from runner.audit.diff.search import diff as diff_runs
from runner.audit.replay.replay import Replay
from runner.audit.replay.replay import replay as replay_step
from runner.audit.rerun import Past
from runner.audit.verify import Verification
from runner.audit.verify import verify as verify_stretches
from runner.config.python_objects import GIVEN
from runner.config.tree import select
from runner.stats.console import logging_to_console
from runner.store.run_dir import RunDir


def replay(
    directory: str | os.PathLike[str],
    *overrides: str,
    step: int | Literal["worst"] = "worst",
    through: int | None = None,
    pdb: bool = False,
    **given: Unpack[GivenObjects],
) -> Replay:
    """Go back to a step, as `runner replay` does. It needs the objects that the run was given, as `resume` does."""
    objects = given_by_key(given)
    with borrowed(objects):
        return replay_step(past_of(directory, overrides, objects), step, through, pdb)


def diff(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    given_b: GivenObjects | None = None,
    **given: Unpack[GivenObjects],
) -> Diff:
    """Find where two runs part, as `runner diff` does. Both get the given objects, and `given_b` has B's own ones."""
    of_a, config = given_by_key(given), RunDir(Path(b)).read()["config"]
    in_both = {key: part for key, part in of_a.items() if GIVEN in (select(config, key, None) or ())}
    of_b = of_a if given_b is None else in_both | given_by_key(given_b)
    with borrowed(of_a), weights_kept(of_b.get("model")), as_guest(of_b):
        return diff_runs(past_of(a, (), of_a), past_of(b, (), of_b))


def verify(
    directory: str | os.PathLike[str], *overrides: str, all: bool = False, **given: Unpack[GivenObjects]
) -> Verification:
    """Train from one checkpoint to the next again and compare, as `runner verify` does."""
    objects = given_by_key(given)
    with borrowed(objects):
        return Verification(list(verify_stretches(past_of(directory, overrides, objects), all)))


def check(*overrides: str, **given: Unpack[GivenObjects]) -> Checks:
    """Look for mistakes that train without an error, as `runner check` does. It takes what `train` takes."""
    objects = given_by_key(given)
    if (model := given.get("model")) is not None and any(map(is_lazy, model.parameters())):
        objects["model"] = copy.deepcopy(model)  # It has no weights yet that could be put back.
    with borrowed(objects):
        return run_checks(partial(new_spec, overrides, objects))


def past_of(directory: str | os.PathLike[str], overrides: tuple[str, ...], objects: Mapping[str, object]) -> Past:
    past = Past(directory, overrides, objects)
    check_given(past.record["config"], objects)
    return past


@contextmanager
def borrowed(objects: Mapping[str, object]) -> Iterator[None]:
    """A given model gets its weights back afterwards."""
    with python_advice(), logging_to_console(to_stderr=True), weights_kept(objects.get("model")), as_guest(objects):
        yield

"""What a sweep must know of a job before it runs: its length, and in which steps it equals another."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.assembly.assemble import Start, assemble
from runner.assembly.blueprint import read_blueprint
from runner.assembly.experiment import Experiment
from runner.assembly.preflight import checked
from runner.config.clock import Clock
from runner.config.names import builtin_value
from runner.config.tree import flatten, under
from runner.data.digests import digest
from runner.introspection.members import methods, read
from runner.optim.schedule import rate_at
from runner.parallel.group import Group
from runner.protocols import PolicyMembers, Stateful

_LENGTH = ("trainer.epochs", "trainer.max_steps", "trainer.max_tokens")


@dataclass(frozen=True)
class Outline:
    clock: Clock
    is_validated: bool
    kind: str  # Jobs of one kind differ only in their lengths and in `steps`.
    steps: np.ndarray  # a row for each step: its rates, momenta, schedules and frozen set

    def steps_in_common(self, other: "Outline") -> int:
        """How many first steps are equal. A last step never is: it is logged and validated, unlike a longer run's."""
        if self.kind != other.kind:
            return 0
        most = min(len(self.steps), len(other.steps)) - 1
        differing = np.flatnonzero((self.steps[:most] != other.steps[:most]).any(1))
        return int(differing[0]) if len(differing) else most


def outline(config: dict[str, Any]) -> Outline:
    unplaced = config | {"trainer": config["trainer"] | {"channels_last": False}}  # Trying that costs a pass.
    experiment = assemble(checked(read_blueprint(unplaced)), Group(), Start()).experiment
    steps, policies = range(experiment.clock.total_steps), experiment.policies
    columns = [[rate_at(policy, step) for step in steps] for policy in policies]
    momenta = [read(PolicyMembers, policy).momentum_at for policy in policies]
    columns += [list(map(curve, steps)) for curve in (*momenta, *experiment.values.curves.values()) if curve]
    frozen = np.zeros(len(steps))
    for stage in experiment.stages:
        frozen[stage.step :] = int(digest(sorted(stage.frozen), stage.still, sorted(stage.modes.items()))[:12], 16)
    has_state = any(read(PolicyMembers, policy).observe or methods(Stateful, policy) for policy in policies)
    kind = digest(_fixed(config, experiment, has_state), [bool(momentum) for momentum in momenta])
    clock = Clock(len(steps), experiment.clock.steps_per_epoch)
    return Outline(clock, experiment.val is not None, kind, np.column_stack([*columns, frozen]))


def _fixed(config: dict[str, Any], experiment: Experiment, has_state: bool) -> str:
    """The settings that two jobs must have in common, as text. The others are compared step by step."""
    free = ["sweep", "schedules"]
    if not has_state:  # Otherwise the rates are not known in advance, so these keys must be equal.
        free += [*_LENGTH, "lr_policy", *(f"updates.{name}.lr_policy" for name in builtin_value(config, "updates"))]
        free += [] if experiment.updates else ["optimizer.lr"]
    # What a checkpoint of changes holds depends on all stages of the freezer.
    if not (experiment.settings.checkpoint.changes_only is True or experiment.blueprint.adapter):
        free.append("freezer")
    own = config.get("_own_", ())
    kept = {key: value for key, value in flatten(config).items() if not under(key, *free) or under(key, *own)}
    groups = [(group.name, group.ratio, group.names) for group in experiment.groups]
    schedules = list(experiment.values.curves), experiment.values.sets
    return json.dumps([kept, groups, schedules, experiment.facts.known.get("mixture")], sort_keys=True, default=repr)

"""A whole run, worked out from the objects that training would use."""

from dataclasses import dataclass
from typing import Any

from runner.assembly.assemble import Start, assemble
from runner.assembly.blueprint import read_blueprint
from runner.assembly.data.mixing import SourcePlan, source_plans
from runner.assembly.experiment import Experiment
from runner.assembly.optimization import make_schedule
from runner.assembly.placing import pass_size, trial_size
from runner.assembly.preflight import checked
from runner.assembly.trials.probe import Probe
from runner.introspection.layer_summary import Summary
from runner.introspection.members import read
from runner.optim.schedule import count_elements, rate_at, stage_at
from runner.parallel.group import Group
from runner.protocols import PolicyMembers
from runner.system.devices import CPU


@dataclass
class Plan:
    experiment: Experiment
    rates: list[float]
    summary: Summary | None

    def schedules(self) -> dict[str, list[float]]:
        return {name: list(map(curve, range(len(self.rates)))) for name, curve in self.experiment.values.curves.items()}

    def momentum(self) -> list[float] | None:
        """Where the policy sets it."""
        at = read(PolicyMembers, self.experiment.policy).momentum_at
        return list(map(at, range(len(self.rates)))) if at else None

    def groups(self) -> list[dict[str, Any]]:
        sizes = {name: parameter.numel() for name, parameter in self.experiment.model.named_parameters()}
        return [
            {"name": group.name, "ratio": group.ratio, "params": sum(sizes[name] for name in group.names)}
            for group in self.experiment.groups
        ]

    def updates(self) -> list[dict[str, Any]]:
        sizes = {name: parameter.numel() for name, parameter in self.experiment.model.named_parameters()}
        return [
            {
                "name": update.name,
                "optimizer": update.optimizer_part.name,
                "own_pass": update.task is not None,
                "every": update.every,
                "params": sum(sizes[name] for name in update.names),
                "lr": [rate_at(update.policy, step) * update.scale for step in range(len(self.rates))],
            }
            for update in self.experiment.updates
        ]

    def sources(self) -> list[SourcePlan]:
        return source_plans(self.experiment.order, self.experiment.train, self.experiment.clock)

    def example(self) -> list[tuple[bool, int, str]]:
        """Of instructions: the first example in runs of tokens, each with whether it is scored, its size and text."""
        facts, target = self.experiment.facts.known, self.experiment.blueprint.data["train"].node.get("_target_")
        if "chat_template" not in facts or not str(target).startswith("runner.data."):
            return []
        from runner.data.text.chat import scored_runs
        from runner.data.text.packing import unpacked
        from runner.data.text.tokenizers import load_tokenizer

        tokens, following = unpacked(self.experiment.train)[0][:2]
        return scored_runs(load_tokenizer(facts["tokenizer"]), tokens.tolist(), following.tolist())

    def as_json(self) -> dict[str, Any]:
        clock, stages = self.experiment.clock, self.experiment.stages
        counts = {stage.step: count_elements(self.experiment.model, stage)[0] for stage in stages}
        starts = range(0, clock.total_steps, clock.steps_per_epoch)
        return vars(clock) | {
            "lr": self.rates,
            "groups": self.groups(),
            "trainable": [counts[stage_at(stages, step).step] for step in starts],
            "updates": self.updates(),
            "sources": self.sources(),
            "momentum": self.momentum(),
            "schedules": self.schedules(),
            "held_norms": [{"step": stage.step, "layers": list(stage.still)} for stage in stages],
        }


def make_plan(config: dict[str, Any], with_summary: bool = True) -> Plan:
    if config["trainer"].get("channels_last") == "auto":  # Trying it costs a pass, and changes nothing in a plan.
        config = config | {"trainer": config["trainer"] | {"channels_last": False}}
    assembly = assemble(checked(read_blueprint(config)), Group(), Start())
    experiment, launcher = assembly.experiment, assembly.experiment.settings.launcher
    ranks = launcher.max_nodes * (launcher.nproc if isinstance(launcher.nproc, int) else 1)
    deferred = experiment.settings.trainer.parallel == "fsdp"
    probe = Probe(experiment, trial_size(experiment, ranks, True) if deferred else pass_size(experiment, ranks), CPU)
    rates = [rate_at(experiment.policy, step) for step in range(experiment.clock.total_steps)]
    if experiment.values.sets or any(read(PolicyMembers, policy).momentum_at for policy in experiment.policies):
        make_schedule(experiment)  # Only an optimizer knows its options. It takes no memory before its first step.
    return Plan(experiment, rates, probe.summary() if with_summary else None)

"""A whole run, worked out from the objects that training would use."""

from dataclasses import dataclass
from typing import Any

from runner.build.assembly import Start, assemble
from runner.build.blueprint import read_blueprint
from runner.build.experiment import Experiment
from runner.build.preflight import checked
from runner.build.probe import Probe
from runner.build.trainer import pass_size
from runner.distributed import CPU, Group
from runner.layer_summary import Summary
from runner.optim.schedule import count_elements, rate_at, stage_at


@dataclass
class Plan:
    experiment: Experiment
    rates: list[float]
    summary: Summary | None

    def groups(self) -> list[dict[str, Any]]:
        sizes = {name: parameter.numel() for name, parameter in self.experiment.model.named_parameters()}
        return [
            {"name": group.name, "ratio": group.ratio, "params": sum(sizes[name] for name in group.names)}
            for group in self.experiment.groups
        ]

    def as_json(self) -> dict[str, Any]:
        clock, stages = self.experiment.clock, self.experiment.stages
        counts = {stage.step: count_elements(self.experiment.model, stage)[0] for stage in stages}
        starts = range(0, clock.total_steps, clock.steps_per_epoch)
        return vars(clock) | {
            "lr": self.rates,
            "groups": self.groups(),
            "trainable": [counts[stage_at(stages, step).step] for step in starts],
        }


def make_plan(config: dict[str, Any], with_summary: bool = True) -> Plan:
    assembly = assemble(checked(read_blueprint(config)), Group(), Start())
    experiment, launcher = assembly.experiment, assembly.experiment.settings.launcher
    ranks = launcher.nnodes * (launcher.nproc if isinstance(launcher.nproc, int) else 1)
    probe = Probe(experiment, pass_size(experiment, ranks), CPU)
    rates = [rate_at(experiment.policy, step) for step in range(experiment.clock.total_steps)]
    return Plan(experiment, rates, probe.summary() if with_summary else None)

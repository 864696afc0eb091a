"""Checking a config as far as that can be done without running the user's own data sets and models."""

import json
from typing import Any

import torch

from runner.assembly.assemble import Start, assemble
from runner.assembly.blueprint import Blueprint, bind_optimizer, read_blueprint, uses_lightning
from runner.assembly.data.splits import set_names, split_parts
from runner.assembly.experiment import make_policy
from runner.assembly.instantiate import blamed, is_builtin
from runner.assembly.metrics import ANY_FACTS, make_metrics
from runner.assembly.trials.probe import resolve_metric
from runner.assembly.updates import read_updates
from runner.config.clock import Clock
from runner.config.metrics import guess_mode
from runner.config.names import builtin_value
from runner.engine.validation.named_sets import set_and_metric
from runner.errors import require, require_version
from runner.introspection.members import read
from runner.lightning.kinds import TASK
from runner.optim.values import read_values
from runner.parallel.group import Group
from runner.protocols import TaskMembers

_TRACKERS = {"runner.stats.trackers.MLflow": "mlflow", "runner.stats.trackers.WandB": "wandb"}
# Jobs that differ only here need not be built twice.
_SHALLOW = ("optimizer", "checkpoint", "log", "logger", "launcher", "sweep", "callbacks", "ema")


def checked(blueprint: Blueprint, with_data: bool = True) -> Blueprint:
    """Find every target and check its arguments. This is quick, so it comes before any data is read."""
    require_version("torch")
    blueprint.task.check_callable()
    data = split_parts(blueprint).values() if with_data else ()
    for part in (blueprint.model, *data, *blueprint.callbacks.values(), *blueprint.frozen.values()):
        part.check()
    blueprint.loader.check(supplied=3)
    if blueprint.sampler:
        blueprint.sampler.check()
    if blueprint.adapter:
        blueprint.adapter.check()
        require("peft", "lora")
    if logger := blueprint.logger:
        logger.check()
        if logger.name in _TRACKERS:
            require(_TRACKERS[logger.name], _TRACKERS[logger.name])
    if blueprint.optimizer.is_given:
        blueprint.optimizer.check()
    else:
        make_optimizer = bind_optimizer(blueprint.optimizer.node)
        if is_builtin(blueprint.optimizer.node):
            with blamed("optimizer", blueprint.optimizer.node):
                make_optimizer([torch.zeros(2, 2, requires_grad=True)])
    blueprint.policy.check_callable()
    read_updates(blueprint.config)
    return blueprint


class Preflight:
    """Checks the jobs of a sweep."""

    def __init__(self) -> None:
        self._built: set[str] = set()
        self._has_rules: dict[str, bool] = {}  # by the nodes of the freezer and the multiplier
        self._modes: dict[str, str | None] = {}  # by all that decides the monitor of a built-in task
        self.mode: str | None = None  # of the latest job's monitor

    def __call__(self, config: dict[str, Any], build_too: bool = True) -> None:
        is_lightning = uses_lightning(config)  # Its data is known only once it is set up, which may take long.
        blueprint = checked(read_blueprint(config), with_data=not is_lightning)
        any_length = Clock(1, 1000)
        if is_builtin(blueprint.policy.node):
            make_policy(blueprint.policy, 1.0 if blueprint.optimizer.is_given else blueprint.lr, any_length)
        read_values(builtin_value(config, "schedules"), any_length)
        parts = (blueprint.freezer, blueprint.multiplier)
        if (nodes := repr([part.node for part in parts])) not in self._has_rules:
            made = [part.make({"clock": any_length}) for part in parts]
            self._has_rules[nodes] = any(getattr(component, "rules", None) for component in made)
        metrics = builtin_value(config, "metrics")
        decisive = repr([blueprint.settings.monitor, blueprint.task.node, config["data"], metrics])
        if decisive not in self._modes or not is_builtin(blueprint.task.node):
            self._modes[decisive] = self._monitor_mode(blueprint)
        self.mode = self._modes[decisive]
        if is_lightning:
            return
        own = not all(is_builtin(part.node) for part in (blueprint.model, blueprint.data["train"]))
        # The user's model may be huge, so it is built only when there are names to match against it.
        has_names = config["init_from"] or read_updates(config) or self._has_rules[nodes]
        if not build_too or (own and not (has_names or blueprint.adapter)):
            return
        identity = {key: value for key, value in config.items() if key not in (*_SHALLOW, "seed")}
        identity["lr_policy"] = {key: value for key, value in config["lr_policy"].items() if key != "lr"}
        if (text := json.dumps(identity)) not in self._built:
            self._built.add(text)
            assemble(blueprint, Group(), Start())

    def _monitor_mode(self, blueprint: Blueprint) -> str | None:
        monitor = blueprint.settings.monitor
        if blueprint.task.target == TASK:  # Only running the module shows what it logs.
            return monitor.mode or guess_mode(monitor.metric or "")
        modes = dict(read(TaskMembers, blueprint.task.make_callable()).metric_modes)
        metric = monitor.metric or next(iter(modes), "val/loss")
        names = list(modes) if is_builtin(blueprint.task.node) else []  # A user's task shows them only when it runs.
        sets = set_names(blueprint)
        if metrics := make_metrics(blueprint.config, ANY_FACTS):
            names, stated = [], metrics.mode(metric)
            modes |= {set_and_metric(metric, sets)[1]: stated} if stated else {}
        return resolve_metric("monitor", metric, monitor.mode, names, modes, sets)[1]

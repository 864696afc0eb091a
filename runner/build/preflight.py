"""Checking a config as far as that can be done without running the user's own data sets and models."""

import json
from typing import Any

import torch

from runner.build.components import blamed, build, build_callable, check, is_builtin, takes_call_arguments
from runner.build.experiment import build_experiment, build_policy, optimizer_factory
from runner.build.probe import Probe, make_monitor, resolve_metric
from runner.build.trainer import loader_node
from runner.clock import Clock
from runner.config.checks import read_as
from runner.config.settings import read_settings
from runner.engine.weights import initialise
from runner.errors import require
from runner.loader.augment import Augment

_TRACKERS = {"runner.stats.trackers.MLflow": "mlflow", "runner.stats.trackers.WandB": "wandb"}
# Jobs that differ only here need not be built twice.
_SHALLOW = ("optimizer", "checkpoint", "log", "logger", "launcher", "sweep", "callbacks", "ema")


def check_components(config: dict[str, Any]) -> None:
    """Find every target and check its arguments. This is quick, so it comes before any data is read."""
    check("task", config["task"], supplied=takes_call_arguments("task", config["task"]))
    check("model", config["model"])
    check("data.train", config["data"].get("train"))
    if config["data"].get("val") is not None:
        check("data.val", config["data"]["val"])
    read_as("data.augment", Augment, config["data"].get("augment") or {})
    check("loader", loader_node(config), supplied=3)
    for name, node in config["callbacks"].items():
        if node is not None:
            check(f"callbacks.{name}", node)
    if target := config["logger"].get("_target_"):
        check("logger", config["logger"])
        if target in _TRACKERS:
            require(_TRACKERS[target], _TRACKERS[target])
    make_optimizer = optimizer_factory(config)
    if is_builtin(config["optimizer"]):
        with blamed("optimizer", config["optimizer"]):
            make_optimizer([torch.zeros(2, 2, requires_grad=True)])
    check("lr_policy", config["lr_policy"], supplied=takes_call_arguments("lr_policy", config["lr_policy"]))


class Preflight:
    """Checks the jobs of a sweep."""

    def __init__(self) -> None:
        self._built: set[str] = set()
        self.mode: str | None = None  # of the latest job's monitor

    def __call__(self, config: dict[str, Any], build_too: bool = True) -> None:
        check_components(config)
        any_length = Clock(1, 1000)
        if is_builtin(config["lr_policy"]):
            build_policy(config, any_length)
        rules = [build(key, config[key], {"clock": any_length}) for key in ("freezer", "lr_multiplier")]
        self._check_monitor(config)
        own = not all(is_builtin(node) for node in (config["model"], config["data"]["train"]))
        # The user's model may be huge, so it is built only when there are names to match against it.
        has_names = config["init_from"] or any(getattr(component, "rules", None) for component in rules)
        if not build_too or (own and not has_names):
            return
        identity = {key: value for key, value in config.items() if key not in (*_SHALLOW, "seed")}
        identity["lr_policy"] = {key: value for key, value in config["lr_policy"].items() if key != "lr"}
        if (text := json.dumps(identity)) not in self._built:
            self._built.add(text)
            self._build(config)

    def _check_monitor(self, config: dict[str, Any]) -> None:
        monitor = read_settings(config).monitor
        modes = getattr(build_callable("task", config["task"]), "metric_modes", {})
        metric = monitor.metric or next(iter(modes), "val/loss")
        # A task that declares no metrics shows their names only when it runs.
        self.mode = resolve_metric("monitor", metric, monitor.mode, list(modes or [metric]), modes)[1]

    def _build(self, config: dict[str, Any]) -> None:
        experiment = build_experiment(config)
        if config["init_from"]:
            initialise(experiment.model, config["init_from"])
        make_monitor(experiment, experiment.policy, Probe(experiment, 2, torch.device("cpu")))

"""Completing a new run's config from its `LightningModule` and its `LightningDataModule`."""

import copy
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from runner.assembly.blueprint import uses_lightning
from runner.assembly.instantiate import locate
from runner.config.checks import signature
from runner.config.names import builtin_value
from runner.config.options import CONF
from runner.config.python_objects import GIVEN
from runner.config.settings import KEYS
from runner.config.spec import RunSpec
from runner.config.tree import override_key, put, select, under
from runner.errors import ConfigError
from runner.lightning.kinds import TASK, is_data_module, is_module, overrides
from runner.parallel.group import Group
from runner.store.record import RunRecord

if TYPE_CHECKING:
    from runner.assembly.lightning.supply import Supply

log = logging.getLogger(__name__)
_DEFAULTS = {"task": "classification", "optimizer": "sgd", "lr_policy": "warmup_cosine"}
_FIRST_FORMAT = 5  # of the runs that take anything from a module
_DIGITS = "runner.data.images.digits.Digits"
_OF_DIGITS = (_DIGITS, "runner.data.images.files.SmallImageFiles")


def for_run(spec: RunSpec, record: RunRecord, group: Group) -> tuple[RunSpec, Mapping[str, object]]:
    """The spec to train by, and the objects for its blueprint. A run that has begun keeps its config."""
    is_copy = "shared" in record and not record["resumes"]  # of another job's first steps, with its own new config
    if record["format"] >= _FIRST_FORMAT and (is_copy or not ("total_steps" in record or "parent" in record)):
        return _adopt(spec, group, with_data=True)
    if not uses_lightning(spec.config):
        return spec, spec.objects
    from runner.assembly.lightning.supply import Supply

    if select(spec.config, "task._target_") == TASK:
        _refuse_settings(spec)
    return spec, Supply(spec.config, spec.objects, group)


def adopted(spec: RunSpec, with_data: bool = True) -> RunSpec:
    """`spec` with all that the module decides and the config has not chosen. Call it in the spec's surroundings."""
    return _adopt(spec, Group(), with_data)[0]


def _adopt(spec: RunSpec, group: Group, with_data: bool) -> tuple[RunSpec, Mapping[str, object]]:
    config, kind = spec.config, _model_class(spec)
    for key in ("data", "data.train"):
        if is_data_module(_class_at(config, key)):
            raise ConfigError(f"{key} names a LightningDataModule. Move its _target_ and arguments to data.module.")
    is_task = select(config, "task._target_") == TASK
    is_default = is_module(kind) and overrides(kind, "training_step") and not _is_chosen(spec, "task")
    if not (is_task or is_default or builtin_value(config, "data.module")):
        return spec, spec.objects
    from runner.assembly.lightning.supply import Supply

    nodes: dict[str, Any] = {}
    if is_task or is_default:
        _refuse_settings(spec)
        nodes |= _task_nodes(spec, kind, is_task)
        if "lr_policy" in nodes and spec.choices.get("lr_multiplier", "none") != "none":
            raise ConfigError(
                "lr_multiplier scales the rate of lr_policy, but the module's configure_optimizers sets the rates. "
                "Choose a policy too, as with lr_policy=constant, or give the module's optimizer several groups."
            )
    supply = Supply(config, spec.objects, group)
    has_loader = (is_task or is_default) and overrides(kind, "train_dataloader") and not _has_own_data(spec)
    if with_data and (has_loader or supply.origin == "data.module"):
        nodes |= _data_nodes(spec, supply, kind if is_task or is_default else None)
    config = copy.deepcopy(config)
    for key, node in nodes.items():
        put(config, key, node)
    supply.read(config)
    links = {k: v for k, v in spec.links.items() if not any(under(k, key) or f"${{{key}." in v for key in nodes)}
    choices = {group: option for group, option in spec.choices.items() if group not in nodes}
    choices = {group: option for group, option in choices.items() if group != "data" or "data.train" not in nodes}
    choices |= {"task": "lightning"} if "task" in nodes else {}
    return replace(spec, config=config, links=links, choices=choices), supply


def _task_nodes(spec: RunSpec, kind: object, is_task: bool) -> dict[str, Any]:
    from runner.lightning.logged import scoring_names

    nodes: dict[str, Any] = {} if is_task else {"task": _option("task", "lightning")}
    if (metric := spec.settings.monitor.metric) and not metric.startswith("val/"):  # as the module logs it
        nodes["monitor.metric"] = f"val/{scoring_names([metric])[metric]}"
    used = ["training_step"]
    if kind is None or overrides(kind, "configure_optimizers"):
        typed = [key for key in map(override_key, spec.overrides) if under(key, "optimizer")]
        if typed and "optimizer" not in typed and spec.choices.get("optimizer") == _DEFAULTS["optimizer"]:
            raise ConfigError(
                f"{typed[0]} is for the config's optimizer, and the module has its own in configure_optimizers. Set "
                "the module's argument, such as model.lr, or replace its optimizer, as with optimizer=adamw."
            )
        if not (_is_chosen(spec, "optimizer") or any(builtin_value(spec.config, "updates").values())):
            keys = ["optimizer", *([] if _is_chosen(spec, "lr_policy") else ["lr_policy"])]
            nodes |= {key: {GIVEN: "model.configure_optimizers()"} for key in keys}
            if "lr_policy" not in keys and spec.links.get("lr_policy.lr") == "${optimizer.lr}":
                nodes["lr_policy.lr"] = "auto"
            used.append("optimizer" if len(keys) == 1 else "optimizer and scheduler")
    others = [key for key in ("optimizer", "lr_policy") if key not in nodes]
    rest = f", and the config's {' and '.join(others)}" if others else ""
    log.info(f"task=lightning: training with the module's {', '.join(used)}{rest}.")
    return nodes


def _data_nodes(spec: RunSpec, supply: "Supply", kind: object) -> dict[str, Any]:
    """`kind` is the class of the module that the task calls, if that is known."""
    if _has_own_data(spec):
        raise ConfigError("data.module and data.train both give the training set. Leave one out.")
    train, origin = supply.training, supply.origin

    def node(split: str) -> dict[str, str]:
        return {GIVEN: f"{origin}.{split}_dataloader()"}

    nodes: dict[str, Any] = {"data.train": node("train"), "data.val": None, "data.predict": None}
    nodes |= {"data.collate": node("train")} if train.collate else {}
    nodes |= {"loader.batch_size": train.batch_size} if train.batch_size else {}
    nodes["loader.drop_last"] = train.drop_last
    if not _is_chosen(spec, "sampler"):
        nodes |= {"loader.shuffle": train.shuffle} | ({} if train.sampler is None else {"sampler": node("train")})
    for split, step in (("val", "validation_step"), ("test", "test_step")):
        is_replaced = _is_chosen(spec, f"data.{split}") or (split == "val" and builtin_value(spec.config, "data.folds"))
        if is_replaced or not overrides(supply.holder, f"{split}_dataloader") or (kind and not overrides(kind, step)):
            continue
        sets = supply.scored(split)
        if split == "test" and len(sets) > 1:
            raise ConfigError(f"{origin}: test_dataloader returns several, and a run has one. Set data.test=null.")
        if sets:
            nodes[f"data.{split}"] = node(split) if "" in sets else {name: node(split) for name in sets}
            nodes.setdefault("loader.val_batch_size", next(iter(sets.values())).batch_size)
    nodes = {key: value for key, value in nodes.items() if key == "data.train" or not _is_chosen(spec, key)}
    if size := nodes.get("loader.batch_size"):
        log.info(f"{origin} gives the data. Its batch size of {size} is loader.batch_size, which all ranks share.")
    return nodes


def _refuse_settings(spec: RunSpec) -> None:
    trainer = spec.settings.trainer
    if trainer.accumulate == "auto":
        raise ConfigError(
            "trainer.accumulate=auto repeats a step that runs out of memory, and a LightningModule's hooks and metrics "
            "would count it twice. Give trainer.accumulate a number."
        )
    if trainer.slices:
        raise ConfigError(
            "trainer.slices cannot give equal results on any rank count with task=lightning, because each rank's "
            "module collects its own outputs and metrics. Set trainer.slices=null."
        )
    if any(builtin_value(spec.config, "metrics").values()):
        raise ConfigError("metrics: a LightningModule gives runner no predictions. Log the metric in validation_step.")


def _model_class(spec: RunSpec) -> object:
    """None where only making the model would tell."""
    return type(spec.objects["model"]) if "model" in spec.objects else _class_at(spec.config, "model")


def _class_at(config: Mapping[str, Any], key: str) -> object:
    """The class that a node makes: its target, the class of a class method, or what a function says it returns."""
    target = select(config, f"{key}._target_", None)
    if not isinstance(target, str) or target.startswith("runner."):
        return None
    found: Any = None
    with suppress(ConfigError):  # The check of all targets reports it.
        found = locate(f"{key}._target_", target)
    if found is None or isinstance(found, type):
        return found
    if isinstance(owner := getattr(found, "__self__", None), type):
        return owner
    with suppress(TypeError, ValueError):
        returned = signature(found).return_annotation
        returned = getattr(found, "__globals__", {}).get(returned) if isinstance(returned, str) else returned
        return returned if is_module(returned) or is_data_module(returned) else None
    return None


def _has_own_data(spec: RunSpec) -> bool:
    train = spec.config["data"].get("train")
    return train is not None and (select(train, "_target_") != _DIGITS or "data=digits" in spec.overrides)


def _is_chosen(spec: RunSpec, key: str) -> bool:
    """Whether the user has typed `key`, or a file or Python has given it another value than the built-in one."""
    if any(under(override_key(override), key) for override in spec.overrides):
        return True
    value = select(spec.config, key, None)
    if key in _DEFAULTS:
        default = _option(key, _DEFAULTS[key])
        own = {name: entry for name, entry in value.items() if f"{key}.{name}" not in spec.links}
        return any(entry != default.get(name, _usual(f"{key}.{name}")) for name, entry in own.items())
    if key in ("data.val", "data.predict"):  # Those of the default data are no choice.
        return value is not None and not str(select(value, "_target_", "")).startswith(_OF_DIGITS)
    return value != _usual(key)


def _usual(key: str) -> object:
    return KEYS[key].default if key in KEYS else None


def _option(group: str, name: str) -> dict[str, Any]:
    return dict(OmegaConf.to_container(OmegaConf.load(CONF / group / f"{name}.yaml")))  # type: ignore[arg-type]

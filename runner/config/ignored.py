"""Finding settings that would have no effect."""

import filecmp
import os
import shlex
from pathlib import Path

from runner.config.checks import describe
from runner.config.composition.explain import GLOBAL_PACKAGE
from runner.config.composition.sources import PROJECT_FILE
from runner.config.names import NAMES, OWN, builtin_value, is_own, table_keys
from runner.config.options import CONF, is_newer
from runner.config.settings import COMPONENTS, NEW_GROUPS, SECTIONS, TABLE_KEYS
from runner.config.spec import RunSpec
from runner.config.tree import override_key, select, under
from runner.errors import suggestion

_TOP = (*SECTIONS, *COMPONENTS, "data", "callbacks", "seed", "init_from", OWN)
_DATA = ("train", "val", "predict", "collate", "augment", "score_test")
_OWN_LOG = "runner writes its own log. Configure Python's logging in your module or a callback."


def ignored_settings(spec: RunSpec, overrides: list[str]) -> dict[str, str]:
    """Each key that has no effect, with the reason. `overrides` are those that the user has just typed."""
    config, typed = spec.config, {override_key(override) for override in overrides}
    reasons = dict.fromkeys(spec.unused_hydra_keys, _OWN_LOG)
    known: dict[str, tuple[str, ...] | list[str]] = {"": _TOP, "data": _DATA, **SECTIONS}
    del known["loader"]  # Its other keys go to its component, which refuses what it does not take.
    for section, names in known.items():
        if is_own(config, section):
            continue
        for name in config.get(section, ()) if section else config:
            key = f"{section}.{name}" if section else str(name)
            if name not in names and key not in NAMES and not _linked(spec, key):
                near = suggestion(str(name), names)
                reasons[key] = f"nothing reads it. {near if near.startswith('Did') else ''}".strip()
    for key in config.get(OWN, ()):
        if not _linked(spec, key):
            form = f"an option, as in {key}=<name>" if key in NEW_GROUPS else describe(NAMES[key].type)
            reasons[key] = f"it is a key of your own, and nothing reads it. runner's {key} is {form}."
    if "experiment" in reasons and "experiment" in spec.choices:
        reasons["experiment"] = f"the keys of {spec.choices['experiment']} are not at the top. {GLOBAL_PACKAGE}"
    if "optimizer.lr" in typed and not _linked(spec, "optimizer.lr", "lr_policy"):
        reasons["optimizer.lr"] = f"lr_policy={spec.choices.get('lr_policy')} sets its own learning rates."
    if spec.settings.log.layers and not config["logger"].get("_target_"):
        reasons["log.layers"] = "its values go to the logger, and there is none. Choose one, as in logger=tensorboard."
    if builtin_value(config, "data.folds"):
        unread = [key for key in typed if under(key, "data.val", "data.val_share") and select(config, key, None)]
        reasons |= dict.fromkeys(unread, "data.folds validates on a fold of the training data.")
    taken = table_keys(config, select(config, "data.train._target_", None))
    if builtin_value(config, "data.keep_groups"):  # These are then honoured or refused.
        taken += ["split_by", "split_as"]
    unread = [f"data.{name}" for name in TABLE_KEYS if name not in taken]
    unread = [key for key in unread if builtin_value(config, key) is not None and not _linked(spec, key)]
    reasons |= dict.fromkeys(unread, "it is for tables (data=csv).")
    if "trainer.epochs" in typed and (length := spec.settings.trainer.length_key) != "trainer.epochs":
        reasons["trainer.epochs"] = f"{length} sets the length. Change that, or set it to null."
    is_replaced = not spec.resume and "0" in map(str, spec.settings.loader.ramp or ())
    if "loader.batch_size" in typed and is_replaced and not _linked(spec, "loader.batch_size"):
        reasons["loader.batch_size"] = "loader.ramp sets the batch size from step 0."
    if spec.settings.trainer.slices and spec.settings.trainer.find_unused_parameters:
        reasons["trainer.find_unused_parameters"] = "trainer.slices allows for unused parameters anyway."
    if "trainer.cuda_graphs" in typed and not spec.settings.trainer.compile:
        reasons["trainer.cuda_graphs"] = "trainer.compile is off."
    if "trainer.val_new_tokens" in typed and not builtin_value(config, "metrics"):
        reasons["trainer.val_new_tokens"] = "it is for text metrics, and `metrics` has none."
    if "sweep.prune_factor" in typed and not spec.settings.sweep.prune:
        reasons["sweep.prune_factor"] = "sweep.prune is not set."
    if any(builtin_value(config, "init_rename").values()) and not config["init_from"]:
        reasons["init_rename"] = "init_from is not set."
    if config["launcher"]["nnodes"] in (1, "1:1") and config["launcher"]["rdzv_endpoint"]:
        reasons["launcher.rdzv_endpoint"] = "launcher.nnodes is 1."
    scheduled = {entry.get("sets"): name for name, entry in builtin_value(config, "schedules").items() if entry}
    reasons |= {key: f"schedules.{scheduled[key]} sets it." for key in typed & scheduled.keys()}
    cycles = str(select(config, "lr_policy.scheduler._target_", "")).endswith((".OneCycleLR", ".CyclicLR"))
    if "optimizer.lr" in typed and cycles and not _linked(spec, "optimizer.lr", "lr_policy.scheduler"):
        reasons["optimizer.lr"] = "lr_policy.scheduler sets its own learning rates. Set its max_lr."
    decays = config["optimizer"].get("weight_decay") != 0 or any(str(k).endswith(".weight_decay") for k in scheduled)
    if config["optimizer"].get("no_decay") and not decays:
        reasons["optimizer.no_decay"] = "optimizer.weight_decay is 0."
    sources = select(spec.hydra, "runtime.config_sources", [])
    ahead = {source["provider"]: source["path"] for source in sources if source["provider"] in ("main", "project")}
    for group, option in spec.choices.items():
        for directory in spec.config_dirs:
            own, builtin = Path(directory, group, f"{option}.yaml"), CONF / group / f"{option}.yaml"
            comes_first = directory in ahead.values() or is_newer(f"{group}/{option}")
            if not comes_first and own.exists() and builtin.exists() and not os.path.samefile(own, builtin):
                reasons[str(own)] = (
                    f"the built-in {group}={option} has the same name and is used instead. Rename your file."
                )
    if not spec.resume:
        named = [source["path"] for source in sources if source["provider"] == "command-line"]
        reasons |= ignored_files([*named, os.path.join(spec.working_dir, "conf")], ahead.get("main"))
    return reasons


def ignored_files(directories: list[str], config_path: str | None) -> dict[str, str]:
    """Each config.yaml in these folders that is not read, with the reason."""
    reasons = {}
    for directory in map(os.path.abspath, directories):
        file = Path(directory, "config.yaml")
        project = file.with_name(f"{PROJECT_FILE}.yaml")
        is_read = config_path and os.path.realpath(config_path) == os.path.realpath(directory)
        is_read = is_read or os.path.realpath(project) == os.path.realpath(file)  # `runner init --adopt` linked it.
        if file.is_file() and not is_read and not filecmp.cmp(file, CONF / "config.yaml", shallow=False):
            can_adopt = file.parent.name == "conf" and not os.path.lexists(project)
            there = "" if os.path.realpath(file.parent.parent) == os.getcwd() else f" in {file.parent.parent}"
            fix = f"Run `runner init --adopt`{there} to use it" if can_adopt else "Move its content there"
            reasons[str(file)] = (
                f"runner reads a project's config from conf/runner.yaml. {fix}, "
                f"or give --config-path {shlex.quote(directory)}"
            )
    return reasons


def _linked(spec: RunSpec, key: str, reader: str | None = None) -> bool:
    """Whether an interpolation, under `reader` if given, refers to `key` or to a part of it."""
    name = key.rpartition(".")[2]
    written = [*spec.links.values(), *spec.hydra_files.values()]
    if reader:
        written = [text for source, text in spec.links.items() if under(source, reader)]
    forms = [f"{start}{end}" for start in (f"${{{key}", f":{key}", f"..{name}", f"${{.{name}") for end in "}.,"]
    return any(form in text for text in written for form in forms)

"""The spec that continues a stored run, and which overrides it can honour."""

from dataclasses import replace
from typing import NoReturn

from runner.config.amend import amend, changes
from runner.config.ignored import ignored_settings
from runner.config.names import builtin_value, is_own
from runner.config.spec import RunSpec
from runner.config.tree import override_key, select, under
from runner.errors import ConfigError
from runner.store.record import RunRecord
from runner.store.run_dir import RunDir, is_locked, refuse_average

# The keys that a resume cannot change, with the reason.
_FIXED = {
    ("model", "task"): "the checkpoint belongs to this model and task",
    ("optimizer._target_", "optimizer.amsgrad", "optimizer.centered"): "the saved optimizer state would not fit",
    ("lr_policy._target_",): "the run keeps its kind of policy, though its settings can change",
    ("data.live",): "it decides which samples each step has",
    ("seed", "loader.shuffle", "loader.drop_last"): "it decides which samples each step has",
    ("data.module._target_", "data.module.batch_size"): "it decides which samples each step has",
    ("data.train._target_", "data.train.split", "data.target"): "the run would continue on other data",
    ("data.folds", "data.fold", "data.test_share"): "it decides which samples the model has trained on",
    ("data.keep_groups",): "it decides which samples the model has trained on",
    ("data.split_by", "data.split_as"): "it decides which rows the model has trained on",
    ("data.pixel_range",): "the model has learnt from images that were scaled by it",
    ("data.extra_fields",): "it decides the tokens of the instructions",
    ("data.seed_generators",): "it decides which random numbers each sample gets",
    ("lr_policy.metric", "lr_policy.mode"): "the policy's best value so far was measured by it",
    ("monitor", "trainer.val_batches", "trainer.val_new_tokens"): "the best checkpoint so far was chosen by it",
    ("init_from", "init_rename"): "the checkpoint's weights take its place",
    ("adapter", "checkpoint.changes_only"): "it decides what the checkpoints hold",
    ("sweep",): "it only applies to a sweep",
}
_FREE_IN_A_BRANCH = ("seed", "lr_policy._target_", "lr_policy.metric", "lr_policy.mode")
_REPEATED_BY_SCRIPTS = ("launcher", "trainer.max_minutes", "trainer.stop_at", "checkpoint.mirror")
_LENGTH = ("trainer.epochs", "trainer.max_steps", "trainer.max_tokens", "early_stop.patience")


def resume_spec(directory: str, record: RunRecord, overrides: list[str], branch: bool = False) -> RunSpec | None:
    """None if the run is finished and no override extends it. A `branch` may also change the seed and the policy."""
    refuse_average(directory, record, "checkpoint to resume")
    stored = RunSpec.from_record(directory, record)
    spec = amend(stored, overrides)
    changed, when = changes(stored, spec), "in a branch" if branch else "on resume"

    def refuse(change: str, reason: str) -> NoReturn:
        raise ConfigError(f"{change} {when}: {reason}.\nStart a new run from these weights with init_from={directory}")

    for key, (old, new) in changed.items():
        reason = next((reason for parents, reason in _FIXED.items() if under(key, *parents)), None)
        base_has_moved = key == "init_from" and old and new and stored.settings.needs_base
        is_free = is_own(spec.config, key) or key in spec.links or (branch and key in _FREE_IN_A_BRANCH)
        if reason and not (is_free or base_has_moved):
            refuse(f"{key} cannot change from {old!r} to {new!r}", reason)
    if (
        spec.settings.loader.sizes != stored.settings.loader.sizes
        and spec.settings.trainer.length_key == "trainer.epochs"
    ):
        raise ConfigError(
            f"{spec.settings.loader.size_key} cannot change {when} while the run's length is in epochs: it decides "
            "which samples each step has, and so how many steps an epoch has.\n"
            f"Also give trainer.max_steps or trainer.max_tokens, or start a new run with init_from={directory}"
        )
    if "loader.batch_size" in changed and spec.settings.loader.ramp:
        raise ConfigError(
            f"loader.batch_size cannot change {when}: loader.ramp sets the batch size. Change that, or also give "
            "loader.ramp=null."
        )
    for name in set(str(spec.settings.monitor.metric).split("/")) & builtin_value(stored.config, "metrics").keys():
        if any(under(key, f"metrics.{name}") for key in changed):
            refuse(f"metrics.{name} cannot change", "the best checkpoint so far was chosen by it")
    if str(select(stored.config, "data.train._target_", None)).endswith(("corpus.Corpus", ".Instructions")):
        for key in ("data.bos", "data.mask_documents", "data.pack"):
            if key in changed and changed[key][0] is not None:  # An older run has no such key.
                refuse(f"{key} cannot change", "it decides what the model sees, and which tokens are scored")
    # optimizer=muon also sets `updates`, which `amend` does not take from an option.
    was_muon, is_muon = (each.choices.get("optimizer") == "muon" for each in (stored, spec))
    if _updates(spec) != _updates(stored) or was_muon != is_muon:
        change = "updates: their names, order, params, tasks and kinds of optimizer or policy cannot change"
        refuse(change, "the saved optimizer state would not fit")
    if spec.settings.debug != stored.settings.debug:
        raise ConfigError("debug cannot change once a run has begun. Start a new run with it.")
    if builtin_value(spec.config, "sampler") != builtin_value(stored.config, "sampler"):
        refuse("sampler cannot change", "it decides which samples each step has")
    is_rmsprop = str(spec.config["optimizer"].get("_target_")).endswith("RMSprop")
    if is_rmsprop and "optimizer.momentum" in changed and not changed["optimizer.momentum"][0]:
        raise ConfigError("optimizer.momentum cannot be turned on: the saved optimizer state has none.")
    typed = {override_key(override) for override in overrides}
    for key, reason in ignored_settings(spec, overrides).items():
        if key in typed:
            raise ConfigError(f"{key} would be ignored: {reason}")
    if record["status"] == "finished":
        if all(under(key, *_REPEATED_BY_SCRIPTS) for key in changed):
            return None
        if not any(key in _LENGTH for key in changed):
            raise ConfigError(
                f"The run is finished, so {', '.join(changed)} would have no effect. "
                f"Extend it too, with a greater {spec.settings.trainer.length_key}."
            )
    return replace(spec, resume_overrides=overrides if changed else [], ranks=record.get("world_size"))


def require_stop_ahead(spec: RunSpec, step: int) -> None:
    """For a resume or a branch from `step` that gives a new `trainer.stop_at`."""
    if (stop_at := spec.settings.trainer.stop_at) and stop_at <= step:
        raise ConfigError(
            f"trainer.stop_at={stop_at}: the run has done {step} steps already. It counts from the run's start, so "
            f"give a number above {step}."
        )


def is_open_to_nodes(run: RunDir) -> bool:
    """Whether the run is in progress and elastic, so that to resume it is to join it."""
    is_running = is_locked(run.path) and run.exists()
    return is_running and RunSpec.from_record(str(run.path), run.read()).settings.launcher.elastic


def _updates(spec: RunSpec) -> list[tuple[object, ...]]:
    def kind(node: dict[str, object] | None) -> list[object]:
        return [(node or {}).get(key) for key in ("_target_", "amsgrad", "centered")]

    return [
        (name, entry["params"], entry.get("task"), kind(entry.get("optimizer")), kind(entry.get("lr_policy")))
        for name, entry in builtin_value(spec.config, "updates").items()
        if entry
    ]

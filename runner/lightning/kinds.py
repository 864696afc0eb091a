"""Recognising Lightning's classes and what a user has overridden in them, and refusing what runner cannot honour."""

from collections.abc import Collection

from runner.config.checks import signature
from runner.errors import ConfigError, suggestion

TASK = "runner.lightning.task.Lightning"
_CORE = ("lightning.pytorch.core.", "pytorch_lightning.core.")
_STATE = "runner saves the module's changed attributes by itself."
_MODES = "After scoring, runner gives each layer the mode that it had."
# The hooks that runner never calls, each with what takes its place.
NEVER_CALLED = {
    "optimizer_step": "Use a scheduler for a warm-up, and on_before_optimizer_step to change gradients.",
    "optimizer_zero_grad": "runner sets the gradients to None before each step.",
    "backward": "runner makes the backward pass. Use on_before_backward or on_after_backward.",
    "configure_gradient_clipping": "Set trainer.clip_grad_norm, or clip in on_before_optimizer_step.",
    "configure_callbacks": "Lightning's callbacks need its Trainer. Use checkpoint.*, early_stop.* or callbacks.",
    "configure_sharded_model": "Rename it to configure_model.",
    "on_save_checkpoint": _STATE,
    "on_load_checkpoint": _STATE,
    "on_validation_model_train": _MODES,
    "on_test_model_train": _MODES,
    "on_validation_model_zero_grad": "runner sets the gradients to None before each step.",
    "training_step_end": "Lightning 2 has removed it. Move its code to training_step.",
    "validation_step_end": "Lightning 2 has removed it. Move its code to validation_step.",
    "test_step_end": "Lightning 2 has removed it. Move its code to test_step.",
    "training_epoch_end": "Lightning 2 has removed it. Use on_train_epoch_end.",
    "validation_epoch_end": "Lightning 2 has removed it. Use on_validation_epoch_end.",
    "test_epoch_end": "Lightning 2 has removed it. Use on_test_epoch_end.",
}
_ARGUMENTS = {
    "dataloader_iter": "runner fetches the batches, so that it can resume exactly. Take `batch` instead.",
    "optimizer_idx": "For several optimizers, use `updates` with a task for each.",
    "hiddens": "Lightning 2 has removed it. Keep the hidden state in an attribute.",
}


def is_module(kind: object) -> bool:
    return _descends(kind, "LightningModule")


def is_data_module(kind: object) -> bool:
    return _descends(kind, "LightningDataModule")


def overrides(holder: object, name: str) -> bool:
    """Whether a module, a data module or the class of one has a method `name` that is not Lightning's own."""
    if not isinstance(holder, type) and name in getattr(holder, "__dict__", ()):
        return True
    method = getattr(holder if isinstance(holder, type) else type(holder), name, None)
    return method is not None and not str(getattr(method, "__module__", "")).startswith(_CORE)


def check_module(module: object, ignore: Collection[str]) -> None:
    """`ignore` names the hooks that the user agrees to go without."""
    kind = type(module).__name__
    if not (is_module(type(module)) and overrides(module, "training_step")):
        raise ConfigError(f"task=lightning needs a LightningModule with a training_step, and the model is a {kind}.")
    if not getattr(module, "automatic_optimization", True):
        raise ConfigError(
            f"model: {kind} uses manual optimization (automatic_optimization = False), and runner makes the backward "
            "pass and the update itself. For several optimizers, use `updates` with a task for each."
        )
    for step in ("training_step", "validation_step", "test_step"):
        for name in signature(getattr(module, step)).parameters.keys() & _ARGUMENTS:
            raise ConfigError(f"model: {kind}.{step} takes {name}, which runner cannot give. {_ARGUMENTS[name]}")
    for name in (name for name in ignore if name not in NEVER_CALLED):
        raise ConfigError(f"task.ignore: {name} is not a hook that runner leaves out. {suggestion(name, NEVER_CALLED)}")
    if found := [name for name in NEVER_CALLED if overrides(module, name) and name not in ignore]:
        lines = [f"model: {kind}.{name} would never be called. {NEVER_CALLED[name]}" for name in found]
        accept = f"To train without: task=lightning task.ignore=[{','.join([*ignore, *found])}]"
        raise ConfigError("\n".join([*lines, accept]))


def _descends(kind: object, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith(_CORE) for base in getattr(kind, "__mro__", ()))

"""Whether a model of transformers runs kernels that it downloads from the Hugging Face hub."""

import logging
import sys
from typing import TYPE_CHECKING

from torch import nn

from runner.errors import ConfigError, first_line
from runner.system.internals import forward_hooks

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)


def use_hub_kernels(model: "PreTrainedModel") -> None:
    """Turn the kernels on at the model's first pass on an accelerator.

    transformers itself chooses kernels only as it loads a model, which is on the CPU, and when the mode changes. So a
    run would go without them until its first validation, and each resume likewise.
    """
    model.register_forward_pre_hook(_follow_device)


def settle_hub_kernels(module: nn.Module, wanted: bool) -> None:
    """Apply model.use_kernels to models that the user's code has loaded: `from_pretrained` turns kernels on unasked."""
    if not (modeling := sys.modules.get("transformers.modeling_utils")):
        return
    for model in module.modules():
        if not isinstance(model, modeling.PreTrainedModel) or not getattr(model, "use_kernels", False):
            continue
        if _follow_device in forward_hooks(model):
            continue
        model.set_use_kernels(False)
        if wanted:
            use_hub_kernels(model)
        else:
            log.info(
                f"model: {type(model).__name__} runs without kernels from the Hugging Face hub. "
                "To use them, build it from a config that has model.use_kernels=true."
            )


def _follow_device(model: "PreTrainedModel", _: object) -> None:
    wanted = model.device.type != "cpu"
    if model.use_kernels == wanted:
        return
    try:
        model.set_use_kernels(wanted)
    except Exception as error:  # Such as no network, no `kernels` package, or a device that it does not know.
        reason = first_line(error).rstrip(".")
        raise ConfigError(
            f"model.use_kernels: transformers cannot load its kernels for {model.device.type}: {reason}.\n"
            "Set it to false."
        ) from error

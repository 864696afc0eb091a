"""Classifiers from timm and torchvision, with a new head and the preprocessing that their weights expect."""

import logging
from typing import Any, Literal

import torch
from torch import Tensor, nn

from runner.config.checks import Count
from runner.data.images.preprocessing import Preprocessing
from runner.errors import ConfigError, first_line, require, suggestion
from runner.tensors.deferred.files import files_deferred

log = logging.getLogger(__name__)
# These have extra heads for training, which the task would not know what to do with.
_AUXILIARY = ("inception_v3", "googlenet")


def timm_model(
    name: str,
    num_outputs: Count,
    pretrained: bool = True,
    crop_mode: Literal["weights", "center", "squash", "border"] = "center",
    **options: Any,
) -> nn.Module:
    """model=timm sets `crop_mode` to "weights". The default is for stored runs without the key, which were cropped."""
    timm = require("timm", "vision")
    if ":" not in name and not timm.is_model(name):
        raise ConfigError(f'model.name: timm has no "{name}". {suggestion(name.partition(".")[0], timm.list_models())}')
    try:
        with files_deferred("safetensors.torch"):
            model = timm.create_model(name, pretrained=pretrained, num_classes=num_outputs, **options)
    except TypeError:
        raise
    except Exception as error:
        raise _no_weights(name, error) from error
    config = timm.data.resolve_model_data_config(model)
    size = options.get("img_size") or config["input_size"][-1]
    mode = config["crop_mode"] if crop_mode == "weights" else crop_mode
    if mode != config["crop_mode"]:
        log.info(
            f"model.crop_mode is {mode}, and {name} expects {config['crop_mode']}. A new run can set it to weights."
        )
    model.preprocessing = Preprocessing(
        size, config["crop_pct"], config["interpolation"], config["mean"], config["std"], mode
    )
    return model


def torchvision_model(name: str, num_outputs: Count, pretrained: bool = True, **options: Any) -> nn.Module:
    models = require("torchvision.models", "vision")
    if name not in (names := models.list_models(module=models)):
        raise ConfigError(f'model.name: torchvision has no classifier "{name}". {suggestion(name, names)}')
    weights = models.get_model_weights(name).DEFAULT
    if name in _AUXILIARY:
        options = {"aux_logits": False, "init_weights": not pretrained, "transform_input": pretrained, **options}
    model = models.get_model(name, num_classes=num_outputs, **options)
    if pretrained:
        try:
            trained = models.get_model(name, weights=weights).state_dict()
        except (OSError, RuntimeError) as error:
            raise _no_weights(name, error) from error
        own = model.state_dict()
        model.load_state_dict({k: v for k, v in trained.items() if k in own and v.shape == own[k].shape}, strict=False)
    if torch.are_deterministic_algorithms_enabled() and isinstance(model, models.VGG | models.AlexNet):
        model.avgpool = _DeterministicPool(model.avgpool.output_size)
    preset = weights.transforms()
    crop, resize = preset.crop_size[0], preset.resize_size[0]
    model.preprocessing = Preprocessing(
        crop, crop / resize, preset.interpolation.value, tuple(preset.mean), tuple(preset.std)
    )
    return model


class _DeterministicPool(nn.AdaptiveAvgPool2d):
    """On CUDA, torch's layer has a deterministic backward pass only for an output of one pixel."""

    output_size: tuple[int, int]

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu:
            return super().forward(input)
        for axis, size in zip((-2, -1), self.output_size, strict=True):
            length = input.shape[axis]
            windows = [(n * length // size, -(-(n + 1) * length // size)) for n in range(size)]
            input = torch.stack([input.narrow(axis, start, end - start).mean(axis) for start, end in windows], axis)
        return input


def _no_weights(name: str, error: Exception) -> ConfigError:
    reason = first_line(error)
    return ConfigError(
        f'model.name: cannot load "{name}": {reason}\nCheck the name and the network, or set model.pretrained=false.'
    )

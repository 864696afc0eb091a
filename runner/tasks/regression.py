"""Regression: an item is (input, value or values). The model learns standardised targets."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import default_collate

from runner.errors import RunError
from runner.introspection.layer_summary import untouched
from runner.protocols import Output
from runner.system.devices import device_of, to_device
from runner.tasks.conventions import forward, pair, precise, require_task, unlabelled
from runner.tasks.labels import training_targets
from runner.tasks.sample_scores import Scores, of_values
from runner.tasks.target_scaling import TargetScaling, loses_differences

log = logging.getLogger(__name__)
_LOSSES: dict[str, Callable[..., Tensor]] = {"mse": F.mse_loss, "mae": F.l1_loss, "huber": F.huber_loss}


class Regression(nn.Module):
    target_kind = "number"
    metric_modes: ClassVar = {"val/rmse": "min", "val/mae": "min", "val/r2": "max", "val/loss": "min"}
    mean: Tensor
    std: Tensor

    def __init__(
        self, loss: Literal["mse", "mae", "huber"] = "mse", standardize: bool = True, keep_offset: bool = True
    ) -> None:
        super().__init__()
        self.loss, self.standardize = _LOSSES[loss], standardize
        self.keep_offset = keep_offset
        self.scaling: TargetScaling | None = None
        self.offset: Tensor | None = None  # No buffer, since not every device has double precision.
        self.register_buffer("mean", torch.zeros(()), persistent=False)
        self.register_buffer("std", torch.ones(()), persistent=False)

    def check_data(self, facts: Mapping[str, Any]) -> None:
        require_task(facts, "regression")

    def prepare(self, model: nn.Module, facts: Any) -> None:
        scaling = self.standardize and facts.remember("target_fold", lambda: _measure(model, facts, self.keep_offset))
        if scaling:
            self.scaling = TargetScaling(**scaling)
            self.mean, self.std = torch.tensor(self.scaling.mean), torch.tensor(self.scaling.std)
            if self.scaling.offset:
                self.offset = torch.tensor(self.scaling.offset, dtype=torch.float64)

    def shifted(self, targets: Tensor) -> Tensor:
        if self.offset is None:
            return targets
        return targets.double() - self.offset.to(targets.device, non_blocking=True)  # The host need not wait for it.

    def unshifted(self, values: Tensor) -> Tensor:
        return values if self.offset is None else values.double() + self.offset.to(values.device)

    def forward(self, model: nn.Module, batch: Any) -> Output:
        outputs, targets = _aligned(model, batch)
        return Output({"loss": self.loss(outputs, (self.shifted(targets).to(self.std.dtype) - self.mean) / self.std)})

    def infer(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """The model's predictions in the target's own units, less any offset."""
        return forward(model, inputs).float() * self.std + self.mean

    def for_metrics(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        values = self.unshifted(outputs.float() * self.std + self.mean)
        return values.squeeze(1), targets.to(values.dtype).squeeze(1)

    def score_samples(self, output: Output) -> Scores:
        outputs, targets = precise(output.predictions), output.targets
        losses = self.loss(outputs, (precise(self.shifted(targets)) - self.mean) / self.std, reduction="none")
        return of_values(losses, self.unshifted(outputs.float() * self.std + self.mean), targets)

    def folds(self) -> list[TargetScaling]:
        return [self.scaling] if self.scaling else []

    def evaluator(self) -> "Errors":
        return Errors(self)

    def predict(self, model: nn.Module, inputs: Tensor) -> list[dict[str, Any]]:
        return self._predicted_rows(self._predicted_values(model, inputs))

    def _predicted_values(self, model: nn.Module, inputs: Tensor) -> Tensor:
        values = self.infer(model, unlabelled(inputs, model))
        return self.unshifted(values.reshape(len(inputs if isinstance(inputs, Tensor) else values), -1))

    def _predicted_rows(self, values: Tensor) -> list[dict[str, Any]]:
        rows = values.tolist()
        return [{"value": row[0]} if len(row) == 1 else {f"value_{i}": v for i, v in enumerate(row)} for row in rows]


class Errors:
    """With several targets, each metric is the mean over them."""

    def __init__(self, task: Regression) -> None:
        self.task = task
        self.batches: list[tuple[Tensor, Tensor]] = []

    def update(self, model: nn.Module, batch: Any, samples: int) -> Output:
        outputs, targets = _aligned(model, batch)
        self.batches.append((outputs, self.task.shifted(targets)))
        return Output({}, predictions=outputs, targets=targets)

    def state(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(outputs.cpu().double().numpy(), targets.cpu().double().numpy()) for outputs, targets in self.batches]

    def compute(self, states: list[Any]) -> Mapping[str, float]:
        outputs, targets = map(np.concatenate, zip(*(batch for state in states for batch in state), strict=True))
        mean, std = self.task.mean.cpu().double().numpy(), self.task.std.cpu().double().numpy()
        errors = outputs * std + mean - targets
        squared = (errors**2).mean(axis=0)
        with np.errstate(all="ignore"):  # Constant targets have no R2.
            r2 = (1 - squared / targets.var(axis=0)).mean()
        loss = self.task.loss(torch.from_numpy(outputs), torch.from_numpy((targets - mean) / std))
        return {"rmse": np.sqrt(squared).mean(), "mae": np.abs(errors).mean(), "r2": r2, "loss": loss}


def _aligned(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """Outputs and targets, both of shape (N, targets): broadcasting one against the other would pass in silence."""
    inputs, targets = pair(batch)
    outputs = forward(model, inputs)
    if outputs.numel() != targets.numel():
        raise RunError(f"The model gives {tuple(outputs.shape)} for targets of {tuple(targets.shape)}. Match them.")
    return outputs.reshape(len(targets), -1), targets.reshape(len(targets), -1)


def _measure(model: nn.Module, facts: Any, keep_offset: bool) -> dict[str, Any] | None:
    item = facts.train[0]
    if isinstance(item, Mapping):
        target, two = pair(item)[1], pair(default_collate([item] * 2))[0]
    else:
        target, two = item[1], torch.stack([torch.as_tensor(item[0])] * 2)
    width = torch.as_tensor(target).numel()
    layer = _output_layer(model, to_device(two, device_of(model)), width)
    if layer is None:
        log.warning(
            "Targets are not standardised: the model does not end in a Linear with a bias, which runner needs to undo "
            "the scaling."
        )
        return None
    targets = torch.cat(list(training_targets(facts))).double().reshape(-1, width)
    std, lossy = targets.std(dim=0, correction=0), loses_differences(targets.numpy()) & keep_offset
    offset = targets.mean(dim=0).round() * torch.from_numpy(lossy)
    # Rounded to the single precision that training uses.
    mean = (targets - offset).mean(dim=0).float().tolist()
    scaling = {"layer": layer, "mean": mean, "std": std.where(std > 0, 1).float().tolist()}
    if not lossy.any():
        return scaling
    log.warning(
        "The targets are too large for fp32 to hold their differences, so the model predicts their distance from "
        f"{offset.tolist()}. Metrics and predict add that back, and model.safetensors has it in its metadata. "
        "+task.keep_offset=false puts it into the weights anyway."
    )
    return scaling | {"offset": offset.tolist()}


def _output_layer(model: nn.Module, two_inputs: Any, width: int) -> str | None:
    """The linear layer whose output the model returns unchanged, found by planting values in it."""
    planted = torch.linspace(-50, 70, 2 * width).view(2, width).to(device_of(model))
    for name, layer in reversed(list(model.named_modules())):
        if isinstance(layer, nn.Linear) and layer.bias is not None and layer.out_features == width:
            with (
                layer.register_forward_hook(lambda *call: planted.clone() if call[2].shape == planted.shape else None),
                untouched(model),
            ):
                if torch.equal(forward(model, two_inputs).flatten(), planted.flatten()):
                    return name
    return None

"""A callback that keeps one submodule as the moving average of another, as in BYOL, DINO and Mean Teacher."""

import logging
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from runner.config.checks import Share, check_arguments
from runner.errors import ConfigError, suggestion
from runner.tensors.sharded import local

if TYPE_CHECKING:
    from runner.engine.run import Run

log = logging.getLogger(__name__)


class MovingAverage:
    """After each update, `target = momentum * target + (1 - momentum) * source`.

    `momentum` is a number or the name of a schedule. `buffers` says what becomes of the target's norm statistics.
    """

    def __init__(
        self,
        source: str,
        target: str,
        momentum: Share | str = 0.996,
        buffers: Literal["average", "copy", "own"] = "average",
        copy_at_start: bool = True,
    ) -> None:
        self.source, self.target, self.momentum = source, target, momentum
        self.buffers, self.copy_at_start = buffers, copy_at_start
        check_arguments("MovingAverage", MovingAverage, vars(self))

    def check_before_training(self, run: "Run", key: str) -> None:
        source = _submodule(f"{key}.source", run.model, self.source)
        target = _submodule(f"{key}.target", run.model, self.target)
        self._check_momentum(run, f"{key}.momentum")
        theirs = source.state_dict(keep_vars=True)
        stored = target.state_dict(keep_vars=True)
        own = {name: t for name, t in (*target.named_parameters(), *target.named_buffers()) if name in stored}
        own = {name: tensor for name, tensor in own.items() if tensor is not theirs.get(name)}
        if not own:
            raise ConfigError(f'{key}.target: "{self.target}" has no weights of its own. Make it with copy.deepcopy.')
        for name, tensor in own.items():
            if name not in theirs or (tensor.shape, tensor.dtype) != (theirs[name].shape, theirs[name].dtype):
                raise ConfigError(
                    f"{key}: {self.target}.{name} has no counterpart of its shape and type in {self.source}. "
                    "Name two submodules that are built alike."
                )
            if tensor.requires_grad:
                raise ConfigError(
                    f"{key}.target: {self.target}.{name} is trainable, so the optimizer would update it too. Freeze "
                    f"{self.target} with a rule of the freezer, or with requires_grad_(False)."
                )
            if tensor.dtype in (torch.float16, torch.bfloat16):
                raise ConfigError(
                    f"{key}.target: {self.target}.{name} is {tensor.dtype}, in which most updates would round away. "
                    "Keep the weights in float32, and set trainer.precision."
                )
        buffers = [name for name, tensor in own.items() if not isinstance(tensor, nn.Parameter)]
        followed = [] if self.buffers == "own" else buffers
        # A count has no average, and that of a mask's -inf with itself is NaN.
        smooth = [name for name in followed if own[name].is_floating_point() and own[name].isfinite().all()]
        self._names = list(own)
        self._averaged = [name for name in own if name not in buffers] + (smooth if self.buffers == "average" else [])
        self._copied = [name for name in followed if name not in self._averaged]
        self._follows_buffers = bool(followed)

    @torch.no_grad()
    def at_start(self, run: "Run") -> None:
        if self.copy_at_start and run.step == 0:
            torch._foreach_copy_(*self._tensors(run, self._names))
            log.info(f"{self.target} begins as a copy of {self.source}. copy_at_start=false keeps its own weights.")
            if run.ema:
                run.ema.restart()

    @torch.no_grad()
    def after_step(self, run: "Run") -> None:
        if run.skipped:
            return
        if self._follows_buffers:  # Each rank has its own statistics, and a checkpoint keeps the leader's.
            run.group.share_buffers(run.model.get_submodule(self.source))
        momentum = run.values[self.momentum] if isinstance(self.momentum, str) else self.momentum
        if self._averaged:
            torch._foreach_lerp_(*self._tensors(run, self._averaged), 1 - momentum)
        if self._copied:
            torch._foreach_copy_(*self._tensors(run, self._copied))

    def _tensors(self, run: "Run", names: list[str]) -> tuple[list[Tensor], list[Tensor]]:
        """This rank's part of the target's and the source's. A layer may have replaced its buffer since last time."""

        def of(path: str) -> list[Tensor]:
            module = run.model.get_submodule(path)
            found = dict(module.named_parameters(remove_duplicate=False))
            return [local(found[name] if name in found else module.get_buffer(name)) for name in names]

        return of(self.target), of(self.source)

    def _check_momentum(self, run: "Run", key: str) -> None:
        if not isinstance(self.momentum, str):
            return
        if self.momentum not in run.values:
            raise ConfigError(f"{key}: there is no schedules.{self.momentum}. Add it, or give a number from 0 to 1.")
        low, high = run.values.curves[self.momentum].extremes()
        if low < 0 or high > 1:
            raise ConfigError(f"{key}: schedules.{self.momentum} spans {low:g} to {high:g}. Keep it from 0 to 1.")


def _submodule(key: str, model: nn.Module, name: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    if name not in modules:
        raise ConfigError(f'{key}: {type(model).__name__} has no submodule "{name}". {suggestion(name, modules)}')
    return modules[name]

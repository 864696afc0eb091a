"""`trainer.activation_checkpointing`: modules that keep only their inputs, and run again in the backward pass."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from runner.engine.activation_checkpointing.blocks import KEY, briefly, chosen_blocks
from runner.engine.activation_checkpointing.replay import Inputs, Moment
from runner.system.internals import forward_hooks

log = logging.getLogger(__name__)
_REPEATABLE = ("torch", "runner", "transformers", "peft")  # whose hooks may run twice


class Recomputing:
    """Sets `forward` on the modules themselves. A wrapper around them would change their names."""

    def __init__(self, model: nn.Module, regex: str) -> None:
        blocks = chosen_blocks(model, regex)
        self.before = {block: vars(block).get("forward") for block in blocks.values()}
        for name, block in blocks.items():
            vars(block)["forward"] = _Forward(name, block)
        log.info(f"Recomputing {len(blocks)} of the model's modules in the backward pass: {briefly(list(blocks))}")

    def remove(self) -> None:
        for block, forward in self.before.items():
            del vars(block)["forward"]
            if forward is not None:
                vars(block)["forward"] = forward


class _Forward:
    def __init__(self, name: str, block: nn.Module) -> None:
        self.name, self.block, self.is_own = name, block, "forward" in vars(block)
        self.plain = self.__wrapped__ = block.forward  # The latter is for those who read its signature.
        self.copies_inputs = True  # until a backward pass has shown that nothing writes over them
        self.was_overwritten = self.has_warned = False
        # In a graph, recomputing would read statistics that a second call of the model has since changed.
        self.has_statistics = any(getattr(layer, "track_running_stats", False) for layer in block.modules())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets the plain method."""
        return (partial, (self.plain,)) if self.is_own else (getattr, (self.block, "forward"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or torch.compiler.is_exporting() or torch.jit.is_tracing():
            return self.plain(*args, **kwargs)
        if torch.compiler.is_compiling() and not self.has_statistics:
            return checkpoint(self._in_graph, args, kwargs, use_reentrant=False)
        return self._eager(args, kwargs)

    def _in_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return self.plain(*args, **kwargs)
        # Torch could not trace the module, and would repeat its side effects. So its checkpoint is left empty.
        with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return self._eager(args, kwargs)

    @torch.compiler.disable
    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layers = list(self.block.modules())
        if self._is_watched(layers):
            return self.plain(*args, **kwargs)
        inputs = Inputs(self.name, (args, kwargs), self.copies_inputs)
        moment, first = Moment(layers, inputs), [(args, kwargs)]

        def run() -> Any:
            if first:
                args, kwargs = first.pop()
                return self.plain(*args, **kwargs)
            self.copies_inputs = self.was_overwritten = self.was_overwritten or inputs.overwritten()
            args, kwargs = inputs.again()
            with moment.revisited():
                return self.plain(*args, **kwargs)

        output = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
        moment.note_modes()
        return output

    def _is_watched(self, layers: list[nn.Module]) -> bool:
        """Whether a user's hook lies inside. It may collect what it sees, and cannot be left out either."""
        hooks = (hook for layer in layers[1:] for hook in forward_hooks(layer))
        if all(map(_is_repeatable, hooks)):
            return False
        if not self.has_warned:
            self.has_warned = True
            log.warning(
                f"{KEY}: {self.name} keeps its activations, because a forward hook inside it would run twice. Put the "
                "hook on the whole module, or give a regex that matches smaller modules."
            )
        return True


def _is_repeatable(hook: Callable[..., object]) -> bool:
    function = hook.func if isinstance(hook, partial) else hook
    return str(getattr(function, "__module__", "")).partition(".")[0] in _REPEATABLE

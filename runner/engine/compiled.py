"""`trainer.compile`: forward, backward and update as one graph where that can be, else the model alone."""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value
from torch.utils._pytree import tree_leaves

from runner.engine.step import TrainStep, autocast
from runner.engine.update_rules import initial_state, rule_for
from runner.errors import RunError
from runner.layer_summary import untouched
from runner.protocols import Batch
from runner.stats.training import Measured

log = logging.getLogger(__name__)
_MOST_BATCH_SIZES = 4  # the uneven passes of a full batch, and of an epoch's last
_MOST_GRAPHS = 64  # each of those for each frozen set


class CompiledStep(TrainStep):
    def __init__(
        self,
        *arguments: Any,
        batch_size: int | None,
        accumulate: int,
        guarded: bool = False,
        varying: bool = False,
        sliced: bool = False,
        recomputes: bool = False,
    ) -> None:
        super().__init__(*arguments)
        self.batch_size = batch_size
        self.lr = torch.zeros(len(self.optimizer.param_groups), device=self.group.device)
        self.graph: Callable[[Any], Any] | None = None
        self.whole = True
        obstacles = {
            "trainer.slices splits the step": sliced,
            "several ranks average their gradients": self.group.size > 1,
            "trainer.accumulate splits the step": accumulate > 1,
            "the sampler's batches vary in size": batch_size is None,
            "the task takes `run`, which changes with every step": self.parallel.unit.task.wants_run,
            "the guard looks at the loss before the update": guarded,
            "a schedule or the policy sets the optimizer's options": varying,
            "trainer.activation_checkpointing recomputes": recomputes,
            "fp16 scales the loss": self.scaler is not None,
            f"{type(self.optimizer).__name__} with these options has no compiled update": not rule_for(self.optimizer),
        }
        if reason := next((reason for reason, applies in obstacles.items() if applies), None):
            self._model_alone(reason)

    def rewire(self) -> None:
        super().rewire()
        self.graph = None

    def update(self, batch: Batch) -> list[Measured]:
        # An epoch's short last batch is not worth a graph of its own.
        if not self.whole or batch.samples != self.batch_size or batch.samples == 1:
            try:
                return super().update(batch)
            except torch._dynamo.exc.BackendCompilerFailed as error:
                raise RunError(f"torch.compile failed: {_reason(error)}\nSet trainer.compile=false.") from error
        ((part, samples),) = batch.parts
        self._set_rates()
        fresh = self.graph is None
        try:
            self.graph = self.graph or self._compile(part)
            values, count, self.norm = self.graph(part)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit, _Unused) as error:
            self._model_alone(_reason(error))  # Nothing has run yet: these come from tracing.
            return self.update(batch)
        if fresh:
            log.info("Compiled the whole step as one graph.")
        if self.group.device.type == "cuda":  # A CUDA graph writes its next results over these.
            values = {name: v.clone() if torch.is_tensor(v) else v for name, v in values.items()}
            self.norm = self.norm.clone() if self.clip and self.norm is not None else self.norm
            count = count.clone() if torch.is_tensor(count) else count
        return [(values, samples if count is None else count)]

    def _set_rates(self) -> None:
        # The rates are a tensor, so that changing them compiles nothing.
        rates = [group["lr"] for group in self.optimizer.param_groups]
        if len(rates) == 1:
            self.lr.fill_(rates[0])
        else:
            self.lr.copy_(torch.tensor(rates), non_blocking=True)

    def _compile(self, example: Any) -> Callable[[Any], Any]:
        unit, rule, device = self.parallel.unit, rule_for(self.optimizer), self.group.device
        assert rule
        self._refuse_unused(example)
        names = {parameter: name for name, parameter in unit.named_parameters()}
        weights, updates = {}, []
        for index, group in enumerate(self.optimizer.param_groups):
            for parameter in group["params"]:
                if parameter.requires_grad:
                    weights[names[parameter]] = parameter.detach()
                    updates.append((names[parameter], initial_state(self.optimizer, parameter), index, group))
        buffers, lr, precision, clip = dict(unit.named_buffers()), self.lr, self.precision, self.clip

        def loss_of(weights: dict[str, Tensor], buffers: dict[str, Tensor], batch: Any) -> Any:
            with autocast(device, precision):
                loss, values, count = functional_call(unit, (weights, buffers), (batch,))
            extras = values if count is None else values | {"": count}
            return loss, {name: torch.as_tensor(value) for name, value in extras.items()}

        def step(batch: Any) -> Any:
            with torch.no_grad():  # In here it is traced away, and costs a step nothing.
                gradients, (_, values) = grad_and_value(loss_of, has_aux=True)(weights, buffers, batch)
                norm = sum(gradient.square().sum() for gradient in gradients.values()) ** 0.5
                scale = (clip / (norm + 1e-6)).clamp(max=1.0) if clip else 1.0
                for name, state, index, options in updates:
                    rule(weights[name], gradients[name] * scale, state, lr[index], options)
            return values, values.pop("", None), norm

        on_gpu = device.type == "cuda"
        if on_gpu:  # CUDA graphs may write only to tensors that are known to stay where they are.
            states = [tensor for _, state, _, _ in updates for tensor in state.values()]
            for tensor in (*weights.values(), *buffers.values(), lr, *states):
                torch._dynamo.mark_static_address(tensor)
        else:  # The C++ build would warn that it finds no CUDA runtime.
            logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
        backend: dict[str, Any] = {
            "fallback_random": True,  # Dropout draws as it does in eager mode.
            "triton.cudagraphs": on_gpu,
            "cpp_wrapper": device.type == "cpu",
            "guard_filter_fn": _guards_worth_checking,
        }
        torch._dynamo.reset_code(step.__code__)  # or each change of the frozen set would count as a recompilation
        return torch.compile(step, fullgraph=True, options=backend)

    def _refuse_unused(self, example: Any) -> None:
        """The graph would give a parameter outside the loss a gradient of zero, and decay it. Eager leaves it be."""
        modes = [(layer, layer.training) for layer in self.model.modules()]
        with untouched(self.model), torch.enable_grad(), autocast(self.group.device, self.precision):
            for layer, training in modes:
                layer.training = training
            trainable = [parameter for parameter in self.parameters if parameter.requires_grad]
            gradients = torch.autograd.grad(self.parallel.unit(example)[0], trainable, allow_unused=True)
        if any(gradient is None for gradient in gradients):
            raise _Unused("some parameters take no part in the loss")

    def _model_alone(self, reason: str) -> None:
        log.info(f"Compiling the model alone, not the whole step: {reason}.")
        self.whole = False
        _compile_for_training(self.model)


def _guards_worth_checking(guards: list[Any]) -> list[bool]:
    """All on the model, the task and the batch. Half of them only check that torch's own code is unchanged."""
    return [not guard.name.startswith(("G['__import_torch", "__import__('torch")) for guard in guards]


class _Unused(Exception):
    pass


def compile_for_updates(model: nn.Module, in_parts: bool) -> None:
    """`in_parts`: some tasks are an update's own, and those call the model's children rather than the model."""
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    what = "each child of the model" if in_parts and children else "the model"
    log.info(f"Compiling {what} alone, not the whole step: it has several updates.")
    for module in children if in_parts and children else [model]:
        _compile_for_training(module)


def _compile_for_training(model: nn.Module) -> None:
    """Validation stays eager, so that it gives what `runner eval` gives."""
    eager = model.forward
    options: dict[str, Any] = {"fallback_random": True}
    # Left to itself, torch turns to kernels for any size once it has seen two. Which a step gets would then depend
    # on where the process began, and so would its bits. They are kept for samples that differ in shape.
    fixed, flexible = torch.compile(eager, dynamic=False, options=options), torch.compile(eager, options=options)
    sample_shapes: set[tuple[torch.Size, ...]] = set()
    batch_sizes: set[tuple[torch.Size, ...]] = set()

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not model.training:
            return eager(*args, **kwargs)
        if len(sample_shapes) > 1 or len(batch_sizes) > _MOST_BATCH_SIZES:
            return flexible(*args, **kwargs)
        shapes = [leaf.shape for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sample_shapes.add(tuple(shape[1:] for shape in shapes))
        batch_sizes.add(tuple(shape[:1] for shape in shapes))
        with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            return fixed(*args, **kwargs)

    model.forward = forward


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]

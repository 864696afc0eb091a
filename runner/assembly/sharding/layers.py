"""Finding the large embeddings and heads that FSDP can gather on their own."""

import logging
from collections import Counter
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.assembly.experiment import Experiment
from runner.assembly.trials.probe import Probe
from runner.errors import brief
from runner.introspection.layer_summary import untouched
from runner.parallel.wrappers import blocks
from runner.system.internals import is_batch_norm, tree_leaves, write_count

log = logging.getLogger(__name__)
LARGE = 2**22  # elements


def lone_layers(experiment: Experiment, probe: Probe) -> list[str]:
    """The large layers outside any block that share no weight, if a trial pass shows that FSDP can gather them."""
    model = experiment.model
    if any(update.task for update in experiment.updates):
        return []
    if not type(experiment.task).__module__.startswith("runner.tasks."):
        return []  # A user's task may read a weight in some steps only.
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    taken = {layer for block in blocks(model) for layer in block.modules()}
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if name and isinstance(layer, nn.Embedding | nn.Linear) and layer not in taken and not list(layer.children())
        if layer.weight.numel() >= LARGE and all(uses[id(p)] == 1 for p in layer.parameters())
    }
    safe = _safe(list(layers.values()), Probe(experiment, 1, probe.device)) if layers else []
    return [name for name, layer in layers.items() if layer in safe]


def _safe(layers: list[Any], probe: Probe) -> list[nn.Module]:
    """The layers that are called once, whose weights nothing else reads, and whose output is not changed in place."""
    watch, outputs = _Watch(layers), {layer: list[tuple[Tensor, int]]() for layer in layers}

    def enter(layer: nn.Module, _: object) -> None:
        watch.inside = layer

    def leave(layer: nn.Module, _: object, output: Tensor) -> None:
        watch.inside = None
        outputs[layer].append((output, write_count(output)))

    with ExitStack() as hooks, untouched(probe.model), probe.task.state_kept():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(leave))
        for layer in probe.model.train().modules():
            if is_batch_norm(layer):
                layer.eval()  # It cannot take the statistics of one sample.
        try:
            batch = probe.sample[0]
            with watch:
                probe.task(probe.model, batch)
        except Exception as error:  # A layer may need a GPU, or more samples.
            log.info(
                "trainer.parallel=fsdp: large embeddings and heads stay gathered for a whole pass, because a trial "
                f"with one sample before sharding fails ({brief(error)})."
            )
            return []
    # Such a change would drop the hook that gathers the layer for the backward pass.
    intact = [layer for layer, seen in outputs.items() if len(seen) == 1 and write_count(seen[0][0]) == seen[0][1]]
    return [layer for layer in intact if layer not in watch.read_outside]


class _Watch(TorchFunctionMode):
    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.owners = {id(parameter): layer for layer in layers for parameter in layer.parameters()}
        self.inside: nn.Module | None = None
        self.read_outside: set[nn.Module] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):  # A shard also knows its shape and dtype.
            owners = (self.owners.get(id(leaf)) for leaf in tree_leaves((args, kwargs)))
            self.read_outside |= {owner for owner in owners if owner is not None and owner is not self.inside}
        return result

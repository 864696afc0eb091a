"""Making the models of `frozen`, and noticing when one is no longer the model that the run had."""

import logging
from functools import partial

import torch
from torch import nn

from runner.assembly.blueprint import Part
from runner.assembly.experiment import Components
from runner.assembly.instantiate import blamed
from runner.checkpoint.changes import SEED, fingerprints
from runner.data.digests import digest
from runner.engine.frozen import FrozenModels
from runner.errors import ConfigError
from runner.models.hub_kernels import settle_hub_kernels
from runner.system.seeding import random_state_kept, seed_everything

log = logging.getLogger(__name__)
_SEED, _WEIGHTS = "frozen_seed", "frozen_weights"  # facts in run.json


def frozen_models(components: Components, device: torch.device, is_new: bool, may_differ: bool) -> FrozenModels:
    """`is_new`: the trained model starts from its first weights. `may_differ`: other weights only get a warning."""
    parts, known = components.blueprint.frozen, components.facts.known
    if parts and (is_new or _SEED not in known):
        # The model's own seed, so that a copy of its node gives a copy of its first weights.
        known[_SEED] = known.get(SEED, components.settings.seed)

    def make(name: str) -> nn.Module:
        with random_state_kept(device):
            model = _build(parts[name], components, known.get(_SEED, components.settings.seed))
        now = digest(sorted(fingerprints(model, model.state_dict()).items()))
        if known.get(_WEIGHTS, {}).get(name, now) != now:
            change = f"frozen.{name} does not have the weights that it had earlier in this run"
            if not may_differ:
                raise ConfigError(
                    f"{change}.\nRestore them, or override the key that says where they are. To continue with the new "
                    "ones, add --accept-data."
                )
            log.warning(f"{change}. Results that depend on it will differ.")
        known[_WEIGHTS] = known.get(_WEIGHTS, {}) | {name: now}
        return model

    return FrozenModels({name: partial(make, name) for name in parts})


def _build(part: Part, components: Components, seed: int) -> nn.Module:
    seed_everything(seed)  # for the targets that are nested in its arguments
    make = part.maker(components.facts)
    seed_everything(seed)
    try:
        with blamed(part.key, part.node):
            model = make()
            if not part.is_given and type(model).__module__ == "runner.api.result":
                model = model._model_on_cpu()
    except ConfigError as error:  # It may speak of `model`, or of another run.
        raise error if str(error).startswith(part.key) else ConfigError(f"{part.key}: {error}") from error.__cause__
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{part.key}: {part.name} gives a {type(model).__name__}, not an nn.Module.")
    if set(map(id, model.parameters())) & set(map(id, components.model.parameters())):
        raise ConfigError(f"{part.key} shares parameters with the model that is trained. Give a copy.deepcopy of it.")
    settle_hub_kernels(model, part.node.get("use_kernels") is True)
    return model

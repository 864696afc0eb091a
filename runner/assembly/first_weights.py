"""The weights that a model starts from: those of `init_from`, then the adapter."""

import logging
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn
from torch.nn.parameter import is_lazy

from runner.assembly.experiment import Components, Experiment
from runner.assembly.trials.probe import Probe
from runner.checkpoint.changes import SEED, Base, fingerprints
from runner.checkpoint.init_from import initialise
from runner.errors import ConfigError, listed
from runner.introspection.layer_summary import untouched
from runner.models.lora import Attached, freeze_base, refuse_adapted
from runner.optim.adapted import adapted
from runner.store.run_dir import RunDir
from runner.system.seeding import seed_everything
from runner.system.urls import is_url
from runner.tasks.language_model import LanguageModel

log = logging.getLogger(__name__)


@dataclass
class FirstWeights:
    base: Base | None = None  # None: the run's files are whole, and of the model as it is built
    attached: Attached | None = None  # None also where a given model had the adapter from an earlier call
    without_weights: list[str] = field(default_factory=list)  # from `init_from`


def lazy_names(model: nn.Module) -> list[str]:
    return [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if is_lazy(tensor)]


def for_new_run(components: Components, lazy: Collection[str]) -> FirstWeights:
    """`lazy`: the tensors that got their size from the data. The base has no fingerprint yet."""
    settings, model, part, first = components.settings, components.model, components.blueprint.adapter, FirstWeights()
    if part:
        refuse_adapted(model)
    if settings.init_from:
        first.without_weights = initialise(model, settings.init_from, settings.init_rename)
    if not (part or settings.checkpoint.changes_only is True):
        return first
    plan = None
    if part:
        is_language_model = isinstance(components.task, LanguageModel)
        plan = part.make().choose(model, {*first.without_weights, *lazy}, is_language_model)
        if clash := [name for name in plan.layers if f"{name}.weight" in lazy]:
            raise ConfigError(
                f"adapter: {clash[0]} is a lazy layer, so it has learned nothing. Add it to adapter.train."
            )
        if clash := [scaling.layer for scaling in components.folds() if scaling.layer in plan.layers]:
            raise ConfigError(
                f"adapter: runner scales the regression targets through {clash[0]}, so that layer must be trained in "
                "full. Add it to adapter.train."
            )
        seed_everything(settings.seed)
        first.attached = Attached(model, plan)
        freeze_base(model, plan)
        added = sum(p.numel() for name, p in model.named_parameters() if plan.adds(name))
        log.info(
            f"adapter: LoRA of rank {plan.rank}, with {added:,} parameters, on {listed(plan.layers, 3)} "
            f"(adapter.targets). Trained whole: {listed(plan.whole, 3) or 'nothing'} (adapter.train)."
        )
    first.base = _from_here(components, Base(plan))
    components.facts.remember(SEED, lambda: settings.seed)
    return first


def for_stored_run(components: Components, base: Base) -> FirstWeights:
    """Make the base again, and refuse any other."""
    settings, model, first = components.settings, components.model, FirstWeights(_from_here(components, base))
    advice = _how_to_restore(components, base)
    if base.adapter is None or adapted(model) != base.adapter:
        if base.fingerprint and settings.init_from:
            try:
                initialise(model, settings.init_from, settings.init_rename, quiet=True)
            except ConfigError as error:
                raise ConfigError(f"{error}\nThe run saved only the weights that it changed. {advice}") from error
        first.attached = Attached(model, base.adapter) if base.adapter else None
    try:
        base.require(model, advice)
    except ConfigError:
        if first.attached:
            first.attached.remove()
        raise
    if base.adapter:
        freeze_base(model, base.adapter)
    return first


def fingerprinted(experiment: Experiment, base: Base, lazy: Collection[str]) -> Base:
    """`base`, leaving out all that can be made again. What trains from the start is always kept: it may be random."""
    if experiment.settings.checkpoint.changes_only is False:
        return base
    model, is_given = experiment.model, experiment.blueprint.model.is_given
    # A given model is changed in place, so a checkpoint must also be able to take back what changes after it.
    stages = experiment.stages if is_given else experiment.stages[:1]
    kept = {id(p) for name, p in model.named_parameters() if any(name not in stage.frozen for stage in stages)}
    if base.adapter:  # Its first values are random, and no later process draws the same ones.
        kept |= {id(p) for name, p in model.named_parameters() if base.adapter.adds(name)}
    kept |= set(map(id, model.buffers())) if is_given else set()
    kept |= {id(p) for scaling in experiment.folds() for p in model.get_submodule(scaling.layer).parameters()}
    rest = {name for name, value in model.state_dict(keep_vars=True).items() if id(value) not in kept} - set(lazy)
    base = replace(base, fingerprint=fingerprints(model, rest))
    if base.fingerprint:
        log.info(
            f"Checkpoints and model.safetensors leave out {len(base.fingerprint)} tensors while they stay unchanged, "
            f"so keep {base.init_from or 'the base model'} as it is. checkpoint.changes_only=false writes them whole."
        )
        if base.init_from and _is_passing(Path(base.init_from)):
            log.warning(
                f"init_from: {base.init_from} may be replaced as its run continues, and this run's weights cannot be "
                "loaded without it. Start from a copy of the checkpoint, or set checkpoint.changes_only=false."
            )
    return base


def check_adapter(experiment: Experiment, probe: Probe) -> None:
    """Refuse an adapter that could learn nothing."""
    model = experiment.model
    if not (experiment.blueprint.adapter and (plan := adapted(model))):
        return
    own = {name for name, _ in model.named_parameters() if plan.adds(name)}
    if all(own <= stage.frozen for stage in experiment.stages):
        raise ConfigError("freezer: it freezes the whole adapter. The base is frozen anyway, so set freezer=none.")
    called: set[nn.Module] = set()
    with ExitStack() as hooks, untouched(model):
        for name in plan.layers:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(lambda m, _: called.add(m)))
        try:
            probe.run()
        except Exception:  # A task need not work in eval mode.
            return
    if idle := [name for name in plan.layers if model.get_submodule(name) not in called]:
        message = (
            f"adapter.targets: a trial batch did not call {listed(idle, 3)}. An adapter has no effect on a layer "
            "that is unused, or whose weight the model reads for itself. Choose other layers."
        )
        if not called and not any(update.task for update in experiment.updates):
            raise ConfigError(message)
        log.warning(message)


def _from_here(components: Components, base: Base) -> Base:
    source = components.settings.init_from
    return replace(
        base,
        init_from=source if not source or is_url(source) else str(Path(source).expanduser().absolute()),
        init_rename=components.settings.init_rename,
    )


def _how_to_restore(components: Components, base: Base) -> str:
    if source := base.init_from:
        return (
            f"It began with the weights that {source} had then. Put them back, or say where they are with init_from=."
        )
    if components.blueprint.model.is_given:
        return "Give model= with the weights that it had when the run began."
    return "Restore the pretrained weights, or for random ones the model's code and the version of torch."


def _is_passing(source: Path) -> bool:
    """Whether these are the weights of a run that has not finished."""
    with suppress(ConfigError):
        run = RunDir(source.parent.parent if source.parent.name == "checkpoints" else source)
        return run.path.is_dir() and run.exists() and run.read()["status"] != "finished"
    return False

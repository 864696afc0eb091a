"""A new run's first weights: fitting those of a file to the model, and reporting the rest."""

import copy
import logging
import re
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.checkpoint.changes import Changes
from runner.checkpoint.weight_sources import read_weights
from runner.checkpoint.weights import Weights
from runner.config.checks import read_as
from runner.data.download import cache_dir
from runner.errors import ConfigError, listed
from runner.mirror.client import fetch_weights
from runner.models.lora import Attached
from runner.optim.matching import check_regex
from runner.system.urls import is_url
from runner.tensors.deferred.tensor import deferred, deferring, is_deferred

log = logging.getLogger(__name__)
Names = dict[str, str]  # a name in the file -> the name that the model is given


@dataclass(frozen=True)
class RenameRule:
    regex: str
    replacement: str | None  # None leaves the tensor out


@dataclass
class _Outcome:
    loaded: set[str] = field(default_factory=set)
    reshaped: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    refusal: str = ""


def initialise(
    model: nn.Module, source: str, rename: Mapping[str, Any] | None = None, quiet: bool = False
) -> list[str]:
    """Load what fits from `source`, and report the rest. Gives the parameters that got no weights."""
    try:
        found = _read_whole(model, _local(source))
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from error
    return _fit(model, found, source, rename, logging.DEBUG if quiet else logging.INFO)


def _local(source: str) -> Path:
    return fetch_weights(source, cache_dir("weights")) if is_url(source) else Path(source).expanduser()


def _read_whole(model: nn.Module, path: Path, above: tuple[Path, ...] = ()) -> Weights:
    """All weights for `path`. A file that holds only changes is completed from its base, and its adapter is merged."""
    found, in_pieces = read_weights(path), any(map(is_deferred, model.parameters()))
    if in_pieces:  # Each is read when the block that it belongs to is sharded.
        dense = {name: t for name, t in found.items() if torch.is_tensor(t) and t.layout == torch.strided}
        found.update({name: deferred(partial(Tensor.detach, t), t.shape, t.dtype) for name, t in dense.items()})
    recording = deferring if in_pieces else nullcontext
    if not isinstance(found, Changes):
        return found
    base, trial = found.base, copy.deepcopy(model)
    advice = f"Build the model as {path} did, or start from the whole weights that `runner export` writes of that run."
    try:
        if path.resolve() in above:
            raise ConfigError("That file has replaced the base weights that it needs.")
        if base.fingerprint and base.init_from:
            earlier = _read_whole(trial, _local(base.init_from), (*above, path.resolve()))
            _fit(trial, earlier, base.init_from, base.init_rename, logging.DEBUG)
        with recording():
            attached = Attached(trial, base.adapter) if base.adapter else None
    except ConfigError as error:
        raise ConfigError(f"{path} needs its base. {error}\n{advice}") from error
    base.require(trial, advice)
    weights = {name: value for name, value in trial.state_dict().items() if name in base.fingerprint} | found
    if attached:
        layers = tuple(f"{name}." for name in attached.plan.layers)
        try:
            trial.load_state_dict({n: weights.pop(n) for n in list(weights) if n.startswith(layers)}, strict=False)
        except RuntimeError as error:
            raise ConfigError(f"The adapter of {path} does not fit the model. {advice}\n{error}") from error
        with recording():
            attached.merge()
        weights |= {name: value for name, value in trial.state_dict().items() if name.startswith(layers)}
    return weights


def _fit(model: nn.Module, found: Weights, source: str, rename: Mapping[str, Any] | None, level: int) -> list[str]:
    own = {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    renamed = _renamed(found, rename or {})
    names = {old: _unwrapped(new, own) for old, new in renamed.items()}
    for prefix in _shared_prefixes(names.values()):
        stripped = {old: _unwrapped(new.removeprefix(prefix), own) for old, new in names.items()}
        outcome = _load(model, own, _under_names(found, stripped), source)
        if any(own[name].is_floating_point() for name in outcome.loaded):
            break
    else:
        raise ConfigError(
            f"init_from: no weight in {source} has the name and shape of one in {type(model).__name__}.\n"
            f"The file has {listed(renamed.values(), 3) or 'none left'}; the model has {listed(own, 3)}.\n"
            f"{outcome.refusal}"
            "Where only the names differ, add a rule: '+init_rename.a={regex:\"^old\",replacement:new}'"
        )
    log.log(level, f"init_from: loaded {len(outcome.loaded)} of the model's {len(own)} tensors from {source}")
    if prefix:
        log.log(
            level,
            f'init_from: removed the prefix "{prefix}" from every name, because no name matches with it. Use '
            "init_rename for other changes.",
        )
    missing = [name for name in own if name not in outcome.loaded and name not in outcome.reshaped]
    for what, group in (
        ("of another shape, left as initialised", list(outcome.reshaped.values())),
        ("missing from the file, left as initialised", missing),
        ("left out by init_rename", [name for name in found if name not in names]),
        ("not in the model, unused", outcome.unused),
    ):
        if group:
            log.log(level, f"init_from: {len(group)} {what}: {listed(group, 10)}")
    filled = {id(own[name]) for name in outcome.loaded}  # A tied parameter needs only one of its names.
    return [name for name, parameter in model.named_parameters() if id(parameter) not in filled]


def warn_of_frozen(without_weights: Collection[str], frozen: Collection[str]) -> None:
    if names := [name for name in without_weights if name in frozen]:
        log.warning(
            f"init_from: {len(names)} frozen parameters got no weights from it, and stay as the model made them: "
            f"{listed(names, 10)}. Unless that is meant, match their names with init_rename, or do not freeze them."
        )


def _renamed(found: Weights, rules: Mapping[str, Any]) -> Names:
    names = {name: name for name in found}
    for key, node in ((f"init_rename.{name}", node) for name, node in rules.items() if node is not None):
        rule = read_as(key, RenameRule, node)
        check_regex(key, rule.regex)
        pattern = re.compile(rule.regex)
        if not any(map(pattern.search, names.values())):
            raise ConfigError(f'{key}.regex: "{rule.regex}" matches none of the names: {listed(names.values(), 10)}')
        if rule.replacement is None:
            names = {old: new for old, new in names.items() if not pattern.search(new)}
            continue
        try:
            names = {old: pattern.sub(rule.replacement, new) for old, new in names.items()}
        except (re.error, IndexError) as error:
            raise ConfigError(f'{key}.replacement: "{rule.replacement}" does not suit the regex: {error}.') from error
    holders: Names = {}
    for old, new in names.items():
        if holders.setdefault(new, old) != old:
            raise ConfigError(
                f'init_rename gives both "{holders[new]}" and "{old}" the name "{new}". '
                "Narrow the rule, or leave one out with a rule that has replacement=null."
            )
    return names


def _unwrapped(name: str, own: Weights) -> str:
    """`name` without what DDP and torch.compile add, unless the model really has such a child."""
    parts = [part for part in name.split(".") if part != "_orig_mod"]
    while ".".join(parts) not in own and len(parts) > 1 and parts[0] == "module":
        del parts[0]
    return name if name in own else ".".join(parts)


def _shared_prefixes(names: Collection[str]) -> Iterator[str]:
    """The dotted prefixes that all names share, from the empty one to the longest."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels)]
    return ("".join(f"{part}." for part in shared[:length]) for length in range(len(shared) + 1))


def _under_names(found: Weights, names: Names) -> Weights:
    """Renames the tensors, and the layers' versions with them, since a loading hook may convert by version."""
    weights = OrderedDict((new, found[old]) for old, new in names.items())
    stored, versions = getattr(found, "_metadata", {}), dict[str, Any]()
    for old, new in names.items():
        while old and new:
            old, new = old.rpartition(".")[0], new.rpartition(".")[0]
            if old in stored:
                versions.setdefault(new, {k: v for k, v in stored[old].items() if k != "assign_to_params_buffers"})
    vars(weights)["_metadata"] = versions
    return weights


def _load(model: nn.Module, own: Weights, weights: Weights, source: str) -> _Outcome:
    """Loads the tensors that fit. The model's own loading hooks may change them, so our check runs after those."""
    outcome = _Outcome()

    def sift(given: Weights, names: Collection[str]) -> None:
        for name in names:
            # Batch norm puts in its own counter for one that is missing.
            if name not in own or name not in given or given[name] is own[name]:
                continue
            if given[name].shape == own[name].shape:
                outcome.loaded.add(name)
            else:
                outcome.reshaped[name] = f"{name} {tuple(given.pop(name).shape)} -> {tuple(own[name].shape)}"

    def hook(layer: nn.Module, given: Weights, prefix: str, *_: object) -> None:
        sift(given, [prefix + name for name in _tensor_names(layer)])

    # TorchScript takes no hooks.
    layers = {n: m for n, m in model.named_modules(remove_duplicate=False) if not isinstance(m, torch.jit.ScriptModule)}
    watched = {f"{path}.{name}".lstrip(".") for path, layer in layers.items() for name in _tensor_names(layer)}
    sift(weights, [name for name in own if name not in watched])
    with ExitStack() as hooks:
        for layer in set(layers.values()):
            hooks.enter_context(layer.register_load_state_dict_pre_hook(hook))
        try:
            result = model.load_state_dict(weights, strict=False)
        except (RuntimeError, KeyError) as error:
            outcome.refusal = f"{type(model).__name__}.load_state_dict refuses {source}: {error!r}\n"
            if not outcome.loaded:  # A hook may miss its tensor only because of a prefix.
                return outcome
            raise ConfigError(f"init_from: {outcome.refusal}Rename or leave out tensors with init_rename.") from error
    # A model's own load_state_dict may return nothing.
    outcome.unused = list(result.unexpected_keys) if result else [name for name in weights if name not in own]
    return outcome


def _tensor_names(layer: nn.Module) -> list[str]:
    kinds = (layer.named_parameters, layer.named_buffers)
    return [name for named in kinds for name, _ in named(recurse=False, remove_duplicate=False)]

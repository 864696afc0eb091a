"""`adapter=lora`: choosing the layers, and having peft wrap them in place."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from runner.config.checks import Count, Fraction, Positive
from runner.errors import ConfigError, listed, require
from runner.optim.adapted import MARK, Adapted
from runner.optim.matching import backbone_regex

_OFF = "_disable_adapters"  # peft's public switch also sets `requires_grad`, which DDP, FSDP and the freezer rely on.


@dataclass(frozen=True)
class Lora:
    """The settings of `adapter=lora`."""

    rank: Count = 8
    alpha: Positive = 16
    dropout: Fraction = 0.0
    targets: str | Sequence[str] = "auto"
    train: str | None = "auto"

    def choose(self, model: nn.Module, new: Collection[str], is_language_model: bool) -> Adapted:
        """`new`: the parameters that are known to have learned nothing yet."""
        names = [name for name, _ in model.named_parameters()]
        if self.train == "auto":
            head = _head(model, is_language_model)
            whole = [name for name in names if name in head or name in new]
        else:
            whole = [] if self.train is None else _found("adapter.train", self.train, names, "parameter")
        taken = {name.rpartition(".")[0] for name in whole}
        suitable = [name for name in _suitable(model) if name not in taken or f"{name}.weight" not in whole]
        if not suitable:
            raise ConfigError(
                f"adapter: {type(model).__name__} has no linear or convolutional layer to adapt, beside what "
                "adapter.train trains whole. Narrow that, or set adapter=none."
            )
        return Adapted(self.rank, self.alpha, self.dropout, self._layers(model, suitable), whole)

    def _layers(self, model: nn.Module, suitable: list[str]) -> list[str]:
        targets = self.targets
        if targets == "auto":
            usual = require("peft.utils", "lora").TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
            ends = usual.get(getattr(getattr(model, "config", None), "model_type", None), ())
            return [name for name in suitable if any(f".{name}".endswith(f".{end}") for end in ends)] or suitable
        if targets == "all":
            return suitable
        if not targets:
            raise ConfigError("adapter.targets is empty. Give auto, all, a regex, or a list of layers' names.")
        regexes = [targets] if isinstance(targets, str) else [rf"(^|\.){re.escape(end)}$" for end in targets]
        what = "layer that can be adapted"
        chosen = {name for regex in regexes for name in _found("adapter.targets", regex, suitable, what)}
        return [name for name in suitable if name in chosen]


class Attached:
    """The model keeps its class and its forward. An adapted layer's own weights move to `<layer>.base_layer`."""

    def __init__(self, model: nn.Module, plan: Adapted) -> None:
        peft = require("peft", "lora")
        refuse_adapted(model)
        modules = dict(model.named_modules())
        if missing := [name for name in plan.layers if name not in modules]:
            raise ConfigError(f"The adapter is for the layer {missing[0]}, which {type(model).__name__} does not have.")
        self.model, self.plan = model, plan
        self.config = peft.LoraConfig(
            r=plan.rank,
            lora_alpha=plan.alpha,
            lora_dropout=plan.dropout,
            target_modules="|".join(map(re.escape, plan.layers)),  # In a list, "0" would also stand for "body.0".
            fan_in_fan_out=any(_is_transposed(modules[name]) for name in plan.layers),
        )
        self._tuner = peft.LoraModel(model, self.config, "default")
        vars(model)[MARK] = plan
        for name, parameter in model.named_parameters():
            if plan.adds(name):  # In half precision, most updates would round away.
                parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, torch.float32))
        for name in plan.layers:
            if isinstance(modules[name.rpartition(".")[0]], nn.TransformerEncoderLayer):
                # In eval mode it reads its layers' weights and calls none of them, unless one has a hook.
                model.get_submodule(name).register_forward_pre_hook(_nothing)

    def remove(self) -> None:
        self._tuner.unload()
        del vars(self.model)[MARK]

    def merge(self) -> None:
        """Add the adapter into the weights of its layers, which get their names back."""
        self._tuner.merge_and_unload()
        del vars(self.model)[MARK]


def refuse_adapted(model: nn.Module) -> None:
    if any("peft_config" in vars(module) for module in model.modules()):
        raise ConfigError(
            f"adapter: {type(model).__name__} has an adapter already. Give a model without one; with init_from=RUN it "
            "starts from what that run has learned. For small checkpoints of an adapter of your own, set adapter=none "
            "checkpoint.changes_only=true."
        )


def freeze_base(model: nn.Module, plan: Adapted) -> None:
    whole = set(plan.whole)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(plan.adds(name) or name.replace(".base_layer.", ".") in whole)


@contextmanager
def adapter_off(model: nn.Module, ever_trained: Collection[str]) -> Iterator[None]:
    """Also for a model that the user has wrapped with peft. `ever_trained`: parameters that train at any step."""
    modules = dict(model.named_modules())
    was_off = {layer: vars(layer)[_OFF] for layer in modules.values() if _OFF in vars(layer)}
    instead = "name a copy of the base under `frozen`, and use that."
    if not was_off:
        raise ConfigError(f"run.adapter_off(): the model has no adapter. Set adapter=lora, or {instead}")
    added = {
        id(parameter)
        for layer in was_off
        for name, parameter in layer.named_parameters()
        if not name.startswith(("base_layer.", "original_module."))
    }
    base = ((name, p) for name, p in model.named_parameters() if id(p) not in added)
    changing = [name for name, parameter in base if parameter.requires_grad or name in ever_trained]
    changing += [f"{n}.running_mean" for n, m in modules.items() if m.training and vars(m).get("track_running_stats")]
    if changing:
        raise ConfigError(
            f"run.adapter_off(): training also changes {listed(changing, 3)}, so the model without its adapter is not "
            f"the base. Keep all of the base frozen, as with adapter.train=null, or {instead}"
        )
    try:
        for layer in was_off:
            vars(layer)[_OFF] = True
        yield
    finally:
        for layer, flag in was_off.items():
            vars(layer)[_OFF] = flag


def _found(key: str, regex: str, names: list[str], what: str) -> list[str]:
    try:
        found = list(filter(re.compile(regex).search, names))
    except re.error as error:
        raise ConfigError(f'{key}: "{regex}" is not a valid regex: {error}.') from error
    if not found:
        kinds = list(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name, count=1) for name in names))
        raise ConfigError(
            f'{key}: "{regex}" matches no {what}. There are: {", ".join(kinds[:12])}{", ..." if kinds[12:] else ""}'
        )
    return found


def _head(model: nn.Module, is_language_model: bool) -> set[str]:
    """A language model's head is as trained as its body, and may be the largest part of it."""
    named = dict(model.named_parameters())
    if hasattr(model, "base_model_prefix") and isinstance(body := getattr(model, "base_model", None), nn.Module):
        if model.get_output_embeddings() is not None:  # type: ignore[operator]  # It is from transformers.
            return set()
        inside = set(map(id, body.parameters()))
        return {name for name, parameter in named.items() if id(parameter) not in inside}
    if is_language_model or not named:
        return set()
    backbone = re.compile(backbone_regex(model))
    return {name for name in named if not backbone.search(name)}


def _suitable(model: nn.Module) -> list[str]:
    """The layers whose adapter can be merged exactly. A subclass may do anything with its weight."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def suits(layer: nn.Module) -> bool:
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and type(layer).__module__ == nn.Conv2d.__module__:
            plain = layer.groups == 1 and set(layer.dilation) == {1} and layer.padding_mode == "zeros"
        else:
            plain = type(layer) is nn.Linear or _is_transposed(layer)
        return plain and uses[id(layer.weight)] == 1

    return [name for name, layer in model.named_modules() if name and suits(layer)]


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layers."""
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _nothing(*_: object) -> None:
    pass

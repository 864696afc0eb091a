"""transformers' `AutoModel` or any `AutoModelFor...`, checked against the data. The object is transformers' own."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from runner.config.checks import Auto, Count, Fraction, Whole
from runner.data.text.tokenizers import HuggingFace, load_tokenizer
from runner.errors import ConfigError, first_line, require, suggestion
from runner.models.hub_kernels import use_hub_kernels
from runner.tasks.conventions import refuse_encoder_decoder
from runner.tensors.deferred.files import files_deferred

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

log = logging.getLogger(__name__)
_PLAIN, _PREFIX = "AutoModel", "AutoModelFor"
_DROPOUT = re.compile(r"dropout|pdrop")


def huggingface_model(
    name: str,
    kind: str = "auto",
    pretrained: bool = True,
    dropout: Fraction | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    config: Mapping[str, Any] | None = None,
    task: str | None = "auto",
    classes: Sequence[str] | Auto | None = "auto",
    tokenizer: str = "auto",
    vocab_size: Count | Auto = "auto",
    context: Count | Auto = "auto",
    pad_token: Whole | Auto = "auto",
    use_kernels: bool = False,
) -> nn.Module:
    """The arguments from `task` to `pad_token` are facts of the data. One that the data does not state stays "auto"."""
    transformers = require("transformers", "huggingface")
    name, kind = os.path.expanduser(name), _kind_for(task, tokenizer) if kind == "auto" else kind
    kinds = [entry.removeprefix(_PREFIX) for entry in dir(transformers) if entry.startswith(_PLAIN)]
    if kind not in kinds:
        raise ConfigError(
            f"model.kind: transformers has no {_PREFIX}{kind}. {suggestion(kind, kinds)}\n"
            f"For the model without a head, set model.kind={_PLAIN}."
        )
    maker = getattr(transformers, kind if kind == _PLAIN else _PREFIX + kind)
    with _loading(name):
        settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if task == "language_model" and not (
        kind == "CausalLM" and type(settings) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        refuse_encoder_decoder(name, settings)
    elif task == "language_model" and getattr(settings, "is_encoder_decoder", False):
        log.warning(
            f"model: {name} is a sequence-to-sequence model, and only its decoder is used here. To train all of it, "
            "use task=model_loss, as examples/seq2seq does."
        )
    if kind.endswith("Classification") and classes and classes != "auto":
        settings.id2label, settings.label2id = dict(enumerate(classes)), {c: n for n, c in enumerate(classes)}
        if task == "multilabel":  # so that an exported model's pipeline applies a sigmoid
            settings.problem_type = "multi_label_classification"
    if pad_token != "auto":  # A decoder classifies by its last token that is not this one.
        settings.get_text_config().pad_token_id = pad_token
    _override(settings, dropout, config or {})
    options = {"dtype": getattr(torch, dtype), "trust_remote_code": False}
    with _loading(name), files_deferred("transformers.modeling_utils"):
        if pretrained:
            options |= {"ignore_mismatched_sizes": True, "output_loading_info": True, "use_kernels": False}
            model, report = maker.from_pretrained(name, config=settings, **options)
            _check_weights(name, model, report["missing_keys"], [entry[0] for entry in report["mismatched_keys"]])
        else:
            model = maker.from_config(settings, **options)
    is_encoder = type(settings) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if kind == "CausalLM" and is_encoder and not getattr(model.config, "is_decoder", False):
        raise ConfigError(
            f"model.name: {name} is an encoder, which would see the tokens that it is to predict. "
            "Choose a causal model, or make it one with +model.config.is_decoder=true."
        )
    if isinstance(vocab_size, int):
        _check_vocabulary(name, model, vocab_size, tokenizer, pretrained)
    if isinstance(context, int) and context > (limit := positions(model) or context):
        raise ConfigError(f"data.context: {context} is more than the {limit} positions of {name}. Lower it.")
    if hasattr(model.config, "use_cache") and "use_cache" not in (config or {}):
        model.config.use_cache = False  # It only serves generation, which asks for it.
    model.train()
    if use_kernels:
        use_hub_kernels(model)
    return model


def positions(model: nn.Module) -> int | None:
    """How many tokens a transformers model takes at once, if it says so."""
    config: Any = model.config
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:
        return None
    tables = (layer for name, layer in model.named_modules() if name.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return limit if padding is None else limit - padding - 1  # RoBERTa counts from after its padding index.


def _kind_for(task: str | None, tokenizer: str) -> str:
    if task == "language_model":
        return "CausalLM"
    if task in ("classification", "multilabel") and tokenizer != "auto":
        return "SequenceClassification"
    raise ConfigError(
        "model.kind: auto works only with data=corpus, data=instructions and data=text_table. For other data, name "
        f"what comes after {_PREFIX}, as in model.kind=MaskedLM, or set model.kind={_PLAIN} for no head."
    )


def _override(settings: "PretrainedConfig", dropout: float | None, changes: Mapping[str, Any]) -> None:
    if dropout is not None:
        parts = [settings, *filter(None, (getattr(settings, name, None) for name in settings.sub_configs))]
        rates = [(p, k) for p in parts for k, v in vars(p).items() if _DROPOUT.search(k) and type(v) in (int, float)]
        if not rates:
            raise ConfigError(f"model.dropout: a {settings.model_type} model has no dropout. Leave it out.")
        for part, key in rates:
            setattr(part, key, float(dropout))
    for key, value in changes.items():
        if not hasattr(settings, key):
            near = suggestion(key, settings.to_dict())
            raise ConfigError(f"model.config.{key}: a {settings.model_type} model has no such setting. {near}")
        try:
            setattr(settings, key, float(value) if type(getattr(settings, key)) is float else value)
        except Exception as error:  # The hub's checks of types have an exception class of their own.
            raise ConfigError(f"model.config.{key}: {value!r} is not valid. {error}") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Turn off transformers' loading report and progress bar, which every rank would print."""
    logs = require("transformers", "huggingface").logging
    level, has_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if has_bars:
            logs.enable_progress_bar()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except (ConfigError, MemoryError):
        raise
    except Exception as error:
        reason = first_line(error).rstrip(".")
        raise ConfigError(
            f'model.name: cannot load "{name}": {reason}.\nCheck the name or folder, model.kind and the network.'
        ) from error


def _check_weights(name: str, model: "PreTrainedModel", missing: Sequence[str], misfits: Sequence[str]) -> None:
    """Only a head may change its size."""
    base = "" if type(model).__name__.endswith("Model") and model.base_model is model else f"{model.base_model_prefix}."
    if inner := sorted(key for key in misfits if key.startswith(base)):
        raise ConfigError(
            f"model.config: with these settings, {inner[0]} has another size than in {name}. "
            "Leave them out, or set model.pretrained=false."
        )
    if new := sorted({key.rpartition(".")[0] or key for key in (*missing, *misfits)}):
        more = f" and {len(new) - 4} more layers" if len(new) > 4 else ""
        log.info(f"{name} has no weights for {', '.join(new[:4])}{more}. A new run initialises them at random.")


def _check_vocabulary(name: str, model: "PreTrainedModel", size: int, tokenizer: str, pretrained: bool) -> None:
    rows = getattr(model.get_input_embeddings(), "num_embeddings", size)
    if size > rows:
        fix = "Use the model's own tokenizer" if pretrained else f"Set +model.config.vocab_size={size}"
        raise ConfigError(f"model: {name} knows {rows} tokens, and the data has {size}. {fix}.")
    if not pretrained or tokenizer == name:
        return
    try:
        own = load_tokenizer(name)
    except ConfigError:  # Weights that were saved without a tokenizer leave nothing to compare.
        return
    assert isinstance(own, HuggingFace)
    theirs = None if tokenizer == "auto" else load_tokenizer(tokenizer)
    if isinstance(theirs, HuggingFace):
        is_same = own.vocabulary.items() <= theirs.vocabulary.items()
    else:
        is_same = theirs is None and size >= own.vocab_size
    if not is_same:
        raise ConfigError(
            f"model: the data's tokens are not those that {name} has learnt. Use its tokenizer, as data=corpus "
            "does with data.tokenizer left alone, or set model.pretrained=false."
        )

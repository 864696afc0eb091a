"""`export --huggingface`: a folder that `from_pretrained` opens, read back and run before it is kept."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from runner.assembly.experiment import Components
from runner.checkpoint.changes import Changes
from runner.checkpoint.weights import run_weights, write_weights
from runner.data.text.chat import Plain
from runner.data.text.padding import PadTexts
from runner.data.text.tokenizers import HuggingFace, load_tokenizer
from runner.errors import ConfigError, RunError, first_line, require
from runner.inference.description import class_names
from runner.inference.export import step_of, with_calls
from runner.inference.exporter import TOLERANCE, adapter_tolerance, compared
from runner.inference.load import Stored, fold_target_scaling
from runner.inference.model_calls import Call, plain, tensors_in, without_labels
from runner.models.huggingface import quiet_transformers
from runner.models.lora import Attached
from runner.store.exports import note_export
from runner.store.run_dir import RunDir
from runner.system.files import write_error, write_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LISTING = "runner_export.json"
# Beside an adapter, a config.json would make transformers look there for the base's weights too.
_CONFIG = "model_config"
_MERGE = "Add --merge for the whole model."


def export_folder(stored: Stored, folder: Path, merge: bool = False) -> dict[Path, str]:
    """The folder, with what its check found."""
    _earlier_files(folder)
    with with_calls(stored) as (components, found):
        model, adapter = _checked_model(components, merge), components.adapter
        if not (calls := without_labels(model, [call for call in found if call])):
            raise ConfigError("--huggingface: the task calls only parts of the model, so nothing could check a folder.")
        fold_target_scaling(components)
        expected, tolerance = _outputs(model, calls), adapter_tolerance(model) if adapter else TOLERANCE
        components.bound_task.release(model)
        _complete_config(model, components)
        step = step_of(components)
        with _in_place_of(folder, step) as scratch, quiet_transformers():  # It would report the head as missing.
            options: dict[str, Any] = {"dtype": model.dtype, "use_kernels": False}
            if adapter and not merge:
                _write_adapter(adapter, components, run_weights(RunDir(stored.directory), stored.best), scratch)
                what = f"the adapter for {model.name_or_path}"
                if not model.can_generate() or components.blueprint.model.node.get("config"):
                    model.config.save_pretrained(scratch / _CONFIG)
                    config = type(model.config).from_pretrained(scratch / _CONFIG)
                    options |= {"config": config, "ignore_mismatched_sizes": True}
                    what += f", to open with the config in {_CONFIG}/"
            else:
                if adapter:
                    adapter.merge()
                model.save_pretrained(scratch)
                what = "the whole model"
            what += _write_tokenizer(components, scratch)
            try:
                reopened = type(model).from_pretrained(str(scratch), **options)
                worst = compared(folder, _outputs(reopened.eval(), calls), expected, tolerance)
            except Exception as error:
                failure = "" if isinstance(error, RunError) else f"{folder} was not kept: it does not open. "
                raise RunError(
                    failure + first_line(error) + (f"\n{_MERGE}" if adapter and not merge else "")
                ) from error
    note_export(RunDir(stored.directory), [folder], step, stored.best)
    return {folder: f"{what}; outputs within {worst:.2g} of the model's; the weights are of step {step}"}


def _checked_model(components: Components, merge: bool) -> "PreTrainedModel":
    model: Any = components.model
    if "transformers" not in sys.modules or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        raise ConfigError(
            f"--huggingface: {type(model).__name__} is not a model of transformers. Leave it out, and export writes "
            "the whole weights, with any adapter merged."
        )
    if merge and not components.adapter:
        raise ConfigError("--merge: the run has no adapter. Leave it out.")
    is_own = components.settings.init_from or components.blueprint.model.node.get("pretrained") is False
    if components.adapter and not merge and (is_own or not model.name_or_path):
        raise ConfigError(f"--huggingface: from_pretrained could not find the base that this adapter is for. {_MERGE}")
    return model


def _complete_config(model: "PreTrainedModel", components: Components) -> None:
    config, classes = model.config, class_names(components)
    if classes and not model.can_generate() and len(classes) == config.num_labels:
        config.id2label = dict(enumerate(map(str, classes)))
        config.label2id = {name: number for number, name in config.id2label.items()}
    if hasattr(config, "use_cache") and "use_cache" not in (components.blueprint.model.node.get("config") or {}):
        config.use_cache = True  # It was off only for training.


def _write_adapter(adapter: Attached, components: Components, stored: dict[str, Tensor], folder: Path) -> None:
    model: Any = adapter.model
    plan, state = adapter.plan, model.state_dict(keep_vars=True)
    assert isinstance(stored, Changes)
    changed = [name for name in stored if not plan.adds(name)] if stored.base.fingerprint else plan.whole
    modules = sorted({name.rpartition(".")[0] for name in changed})
    for name in changed:
        is_tied = sum(other is state.get(name) for other in state.values()) > 1
        if is_tied or any(f"{layer}.".startswith(f"{name.rpartition('.')[0]}.".lstrip(".")) for layer in plan.layers):
            raise ConfigError(f"--huggingface: the run has changed {name}, which an adapter cannot hold. {_MERGE}")
        if ".base_layer." in name:
            raise ConfigError(f"--huggingface: the run has changed {name}, which is under the adapter. {_MERGE}")
    tensors = require("peft", "lora").get_peft_model_state_dict(model, save_embedding_layers=False)
    tensors |= {name: value for name, value in state.items() if name.startswith(tuple(f"{m}." for m in modules))}
    write_weights(
        folder / "adapter_model.safetensors", {f"base_model.model.{k}": v.detach() for k, v in tensors.items()}
    )
    base = model.name_or_path
    replace(
        adapter.config,
        target_modules=plan.layers,
        modules_to_save=modules or None,
        base_model_name_or_path=os.path.abspath(base) if os.path.isdir(base) else base,
        task_type=_task_type(model),
        inference_mode=True,
    ).save_pretrained(folder)


def _task_type(model: "PreTrainedModel") -> str | None:
    if model.can_generate():
        return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    kinds = {"SequenceClassification": "SEQ_CLS", "TokenClassification": "TOKEN_CLS", "Answering": "QUESTION_ANS"}
    return next((kind for end, kind in kinds.items() if type(model).__name__.endswith(end)), None)


def _write_tokenizer(components: Components, folder: Path) -> str:
    name = components.facts.known.get("tokenizer")
    if not isinstance(name, str):
        if save := getattr(getattr(components.collate, "tokenizer", None), "save_pretrained", None):
            save(folder)  # transformers' collators hold theirs.
            return ", with its tokenizer"
        return "; no tokenizer, as the data names none"
    if not isinstance(tokenizer := load_tokenizer(name), HuggingFace):
        return "; no tokenizer, as its tokens are bytes"
    tokenizer.save(folder)
    if isinstance(components.collate, PadTexts):  # It must make the batches that the classifier was trained on.
        as_trained = {
            "pad_token": tokenizer.own.convert_ids_to_tokens(components.collate.pad),
            "padding_side": "right",
            "model_max_length": components.facts.get("context", tokenizer.own.model_max_length),
            "model_input_names": ["input_ids", "attention_mask"],
            "split_special_tokens": True,
        }
        type(tokenizer.own).from_pretrained(folder, **as_trained).save_pretrained(folder)
    if components.facts.known.get("chat_template") == "plain":
        (folder / "chat_template.jinja").write_text(Plain(tokenizer).as_jinja(), encoding="utf-8")
        return ", with its tokenizer and the chat template that its prompts need"
    return ", with its tokenizer"


@torch.no_grad()
def _outputs(model: "PreTrainedModel", calls: list[Call]) -> list[Tensor]:
    return [tensor for arguments, keywords in calls for tensor in tensors_in(plain(model(*arguments, **keywords)))]


def _earlier_files(folder: Path) -> list[Path]:
    """The files of an earlier export, which this one replaces. A folder with any others is refused."""
    try:
        present = [path for path in folder.iterdir() if not path.name.startswith(".")] if folder.exists() else []
        ours = [_LISTING, *json.loads((folder / _LISTING).read_bytes())["files"]] if present else []
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(f"-o: {folder} is neither empty nor an earlier export. Choose another folder.") from None
    return [path for path in present if path.name in ours]


@contextmanager
def _in_place_of(folder: Path, step: int) -> Iterator[Path]:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as name:
            yield (scratch := Path(name))
            new, earlier = sorted(scratch.iterdir()), _earlier_files(folder)
            if theirs := [p.name for p in new if (folder / p.name).exists() and folder / p.name not in earlier]:
                raise ConfigError(f"-o: {folder / theirs[0]} is not from an earlier export. Choose another folder.")
            # The listing is first, and covers both, so that an export which is cut off can be repeated.
            write_json(folder / _LISTING, {"files": sorted({path.name for path in (*earlier, *new)})})
            for path in earlier:
                if path.name != _LISTING:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            for path in new:
                if path.is_file():  # safetensors leaves its files readable by their owner alone.
                    shutil.copymode(folder / _LISTING, path)
                shutil.move(path, folder / path.name)
            write_json(folder / _LISTING, {"step": step, "files": [path.name for path in new]})
    except (OSError, SafetensorError) as error:
        raise write_error(folder, error if isinstance(error, OSError) else OSError(str(error))) from error

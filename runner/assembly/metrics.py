"""From the config's `metrics` to their objects. torchmetrics is imported only if there are any."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from runner.assembly.experiment import Components
from runner.assembly.instantiate import build, is_builtin
from runner.config.names import builtin_value
from runner.data.text.packing import is_packed
from runner.errors import ConfigError, require
from runner.tasks.language_model import LanguageModel
from runner.tasks.model_loss import ModelLoss

if TYPE_CHECKING:
    from runner.tasks.answers import Answers
    from runner.tasks.metrics import Metrics

# Enough to make a metric, and so to learn its direction, before any data is read.
ANY_FACTS = {"num_classes": 100, "num_outputs": 1}


def metrics_for(components: Components, dataset: object, sharded: bool = False) -> "Metrics | None":
    """A run's metrics. With instructions, those that compare texts get generated answers."""
    facts = components.facts
    metrics = make_metrics(components.config, _outputs_of(components) or facts, dataset)
    # A subclass with a `for_metrics` of its own makes the texts itself.
    gives_logits = getattr(type(components.task), "for_metrics", None) is LanguageModel.for_metrics
    if metrics and metrics.of_text and gives_logits and "chat_template" in facts:
        metrics.answers = _answers(f"metrics.{metrics.of_text[0][0]}", components, dataset, sharded)
    return metrics


def _outputs_of(components: Components) -> dict[str, object]:
    """With task=model_loss, a transformers model knows its classes, which the data need not state."""
    config = getattr(components.model, "config", None)
    if not (isinstance(components.task, ModelLoss) and config and hasattr(config, "id2label")):
        return {}
    if type(components.model).__name__.endswith("Classification"):
        return {"classes": list(config.id2label.values()), "num_outputs": config.num_labels}
    return {"vocab_size": config.vocab_size} if hasattr(config, "vocab_size") else {}


def _answers(key: str, components: Components, dataset: object, sharded: bool) -> "Answers":
    from runner.data.text.chat import chat_format
    from runner.data.text.tokenizers import load_tokenizer
    from runner.models.huggingface import positions
    from runner.tasks.answers import Answers
    from runner.tasks.decoding import Decoder

    facts, model, node = components.facts, components.model, components.blueprint.data["train"].node
    if is_packed(dataset):
        raise ConfigError(
            f"{key} needs an answer generated for each prompt, and data.pack joins several examples into one sample. "
            "Set data.pack=false, or remove the metric."
        )
    if sharded:
        raise ConfigError(
            f"{key} needs generated answers, and under trainer.parallel=fsdp each token would gather the whole model "
            "again. Use trainer.parallel=ddp, or train without the metric and give it to `runner eval`."
        )
    own = node if is_builtin(node) else {}  # An override of `eval` may have changed these.
    tokenizer = load_tokenizer(own.get("tokenizer") or facts["tokenizer"])
    context = own.get("context") or facts["context"]
    window = positions(model) if hasattr(model, "generation_config") else facts["context"]
    decoder = Decoder(tokenizer.vocab_size, chat_format(tokenizer, facts["chat_template"]).stops, window)
    return Answers(decoder, tokenizer.decode, context, components.settings.trainer.val_new_tokens)


def make_metrics(config: Mapping[str, Any], facts: Mapping[str, Any], dataset: object = None) -> "Metrics | None":
    """`dataset` gives the class names if `facts` has none."""
    nodes = {str(name): node for name, node in builtin_value(config, "metrics").items() if node is not None}
    if not nodes:
        return None
    require("torchmetrics", "metrics")
    from runner.tasks.metrics import Metrics

    for name in nodes:
        if "/" in name:
            raise ConfigError(
                f'metrics.{name}: "/" is reserved as the separator in names such as val/loss. Choose a name without '
                "one."
            )
    built = {k: _built(f"metrics.{k}", _filled(f"metrics.{k}", node, facts)) for k, node in nodes.items()}
    classes = facts.get("classes") or getattr(dataset, "classes", None)
    return Metrics(built, classes if isinstance(classes, list | tuple) else ())


def _built(key: str, node: Any) -> object:
    if isinstance(node, dict) and isinstance(keys := node.get("rouge_keys"), list):  # ROUGE takes only a tuple.
        return build(key, node | {"rouge_keys": "auto"}, {"rouge_keys": tuple(keys)})
    return build(key, node)


def _filled(key: str, node: Any, facts: Mapping[str, Any]) -> Any:
    """`node` with its sizes, also those of the metrics that it wraps."""
    if isinstance(node, dict):
        return {name: _filled(f"{key}.{name}", value, facts) for name, value in node.items()}
    if isinstance(node, list):
        return [_filled(f"{key}.{index}", value, facts) for index, value in enumerate(node)]
    name = key.rpartition(".")[2]
    if node != "auto" or name not in ("num_classes", "num_labels", "num_outputs"):
        return node
    # Labelled texts have a vocabulary too, but only a language model predicts it.
    counts = ("num_classes", "classes") if "classes" in facts else ("vocab_size", "num_classes")
    for fact in ("num_outputs",) if name == "num_outputs" else counts:
        if fact in facts:
            return facts[fact] if isinstance(facts[fact], int) else len(facts[fact])
    raise ConfigError(f"{key}: runner cannot work this out from the data. Give the number in place of auto.")

"""Trials of a language model: whether its loss can be chunked, and whether it keeps packed documents apart."""

import logging
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from runner.assembly.trials.probe import Probe
from runner.data.text.packing import is_packed
from runner.engine.precision import autocast
from runner.errors import ConfigError, brief
from runner.introspection.layer_summary import untouched
from runner.tasks.bound_task import BoundTask
from runner.tasks.conventions import forward, pair
from runner.tasks.language_model import MOST_LOGITS, LanguageModel

log = logging.getLogger(__name__)
_LENGTH = 8  # of the trials' rows, in tokens


class _Unchunkable(Exception):
    """Says why."""


def try_language_model(probe: Probe, bound: BoundTask, samples: int) -> None:
    """`samples` is the most that a pass of training may have. Every rank calls this."""
    if not isinstance(task := bound.source, LanguageModel):
        return
    components = probe.components
    task.is_packed |= is_packed(components.trial_set)
    if not (task.is_packed or task.chunked):
        return
    trials, samples = _Trials(probe, task), max(samples, components.settings.loader.val_batch_size or 0)
    if task.is_packed:
        trials.require_documents_apart()
    if task.chunked == "auto" and type(task) is not LanguageModel:
        return  # A subclass may read the logits.
    if not task.chunked or not (task.chunked is True or samples * trials.logits_of_a_sample() > MOST_LOGITS):
        return
    try:
        if bound.metrics and bound.metrics.needs_predictions:
            raise _Unchunkable("`metrics` needs the whole logits")
        trials.chunk_the_head()
    except _Unchunkable as reason:
        if task.chunked is True:
            raise ConfigError(f"task.chunked: {reason}. Change that, or set task.chunked=false.") from None
        log.info(f"task.chunked: the logits are large, but they are computed whole, because {reason}.")
    else:
        if task.chunked == "auto":
            log.info("task.chunked: large logits are computed a few positions at a time, which saves memory.")


class _Trials:
    def __init__(self, probe: Probe, task: LanguageModel) -> None:
        self.probe, self.task, self.model, self.facts = probe, task, probe.model, probe.components.facts
        self.length = min(_LENGTH, self.facts.get("context") or _LENGTH)
        tokens = torch.arange(1, 2 * self.length + 1, device=probe.device) % self.facts.get("vocab_size", 2)
        self.tokens = tokens.view(2, self.length)

    def logits_of_a_sample(self) -> int:
        """0 if the sizes are not known."""
        vocab_size = getattr(getattr(self.model, "config", None), "vocab_size", 0)
        vocab_size = max(vocab_size, self.facts.get("vocab_size", 0))
        if not vocab_size:
            vocab_size = max((len(weight) for weight in self.model.parameters() if weight.ndim == 2), default=0)
        if (context := self.facts.get("context")) is None and self.facts.has_samples:
            context = pair(self.probe.sample[0])[1].shape[1]
        return vocab_size * (context or 0)

    def logits(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        with untouched(self.model), autocast(self.probe.device, self.probe.components.settings.trainer.precision):
            if positions is None:
                return self.probe.in_a_pass(partial(forward, self.model, tokens)).float()
            return self.probe.in_a_pass(partial(self.task.call_packed, self.model, tokens, positions)).float()

    def chunk_the_head(self) -> None:
        from runner.tasks.chunked import ChunkedHead, find_head, forward_replaced

        if (head := find_head(self.model)) is None:
            raise _Unchunkable(
                f"{type(self.model).__name__} does not name its last layer, as `head`, as `lm_head` or through "
                "get_output_embeddings()"
            )
        plain, seen = head.forward, list[Tensor]()

        def spread(hidden: Tensor) -> Tensor:
            """A new model's logits are too small to show a cap."""
            logits = plain(hidden).float()
            seen.append(logits + torch.linspace(-60, 60, logits.shape[-1], device=logits.device))
            return seen[-1].clone()

        try:
            with forward_replaced(head, spread):
                logits = self.logits(self.tokens)
                if len(seen) != 1 or seen[0].shape != logits.shape:
                    raise _Unchunkable("the model's logits are not the result of one call of its head")
                chunked = ChunkedHead(self.model, logits.shape[-1])
                if not torch.allclose(chunked.after_head(seen[0]), logits, rtol=1e-5, atol=1e-5, equal_nan=True):
                    raise _Unchunkable("the model changes the logits that its head gives")
                total = chunked.losses(self.model, partial(self.logits, self.tokens), self.tokens)[0]
        except _Unchunkable:
            raise
        except Exception as error:
            raise _Unchunkable(f"a trial fails ({brief(error)})") from error
        expected = F.cross_entropy(logits.flatten(0, 1), self.tokens.flatten(), reduction="sum")
        if not torch.isclose(total, expected, rtol=1e-3, equal_nan=True):
            raise _Unchunkable(f"a trial gives a loss of {total:.6g} in place of {expected:.6g}")
        self.task.chunked_head = chunked

    def require_documents_apart(self) -> None:
        """Two rows differ only in their first half, which must not show in their second."""
        half, name = self.length // 2, type(self.model).__name__
        if not half:
            return
        tokens, places = self.tokens.clone(), torch.arange(self.length, device=self.probe.device).repeat(2, 1)
        tokens[1, :half], tokens[1, half:] = (tokens[0, :half] + 1) % self.facts.get("vocab_size", 2), tokens[0, half:]
        advice = "Do without data.pack and data.mask_documents. For instructions, sampler=by_length saves padding."
        try:
            joined, apart = self.logits(tokens, places), self.logits(tokens, places - half * (places >= half))
        except TypeError as error:
            raise ConfigError(
                f"model: packed documents need a forward that takes position_ids, and that of {name} fails "
                f"({brief(error)}).\n{advice}"
            ) from error
        seen, leaked = (float((each[0, half:] - each[1, half:]).abs().max()) for each in (joined, apart))
        if leaked > 0.05 * seen:
            raise ConfigError(
                f"model: in {name}, a packed document sees the one before it. A model must start a new document "
                f"wherever its position_ids go back to 0.\n{advice}"
            )
        if not seen:
            log.warning(
                f"model: with its first weights, {name} ignores earlier tokens, so no trial can show that packed "
                "documents stay apart. It must start a new document wherever its position_ids go back to 0."
            )

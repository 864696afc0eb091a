"""What an evaluation keeps of its samples, in memory that does not grow with their number."""

import base64
import io
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from torch import Tensor

from runner.assembly.data.facts import is_stream
from runner.data.images.reading import read_image
from runner.errors import ConfigError
from runner.inference.samples.interval import Buckets
from runner.inference.samples.rows import Columns, ScoredSet, as_rows, counts, has_one_label, predictions
from runner.inference.samples.suspects import Suspects
from runner.inference.samples.watching import POSITION, Chunk
from runner.protocols import Row
from runner.stats.pictures import stretched
from runner.store.evidence import ClassScores, Interval, Shown, Summary
from runner.system.files import finite
from runner.system.internals import tree_leaves
from runner.tasks.sample_scores import CONFUSION, ERRORS, STATES, TALLIES

log = logging.getLogger(__name__)
Sink = Callable[[Columns], None]
_CANDIDATES, _SHOWN = 48, 16  # of the worst samples
_MOST_CONFUSED = 100  # classes
_SIDE, _LONGEST = 160, 400  # of a picture and of a text
_PHOTOS = (".jpg", ".jpeg")


@dataclass
class _Candidate:
    badness: float
    shown: Shown
    chunk: Chunk  # of this sample alone


class Evidence:
    """Of one set, or of the held-out folds of several runs. `sink` gets the rows."""

    def __init__(self, sink: Sink | None) -> None:
        self.sink, self.buckets = sink, Buckets()
        self.names: list[str] = []
        self.tallies: np.ndarray | None = None
        self.confusion: np.ndarray | None = None
        self.suspects: Suspects | None = None
        self.candidates: list[_Candidate] = []
        self.headline: str | None = None
        self.around: tuple[float, float] | None = None  # the interval of a metric that is no function of sums
        self.samples = self.groups = 0

    def begin(self, scored: ScoredSet) -> None:
        self.scored, self._worst, self._first = scored, Chunk(), self.samples
        self._codes = None if scored.groups is None else np.unique(scored.groups, return_inverse=True)[1]
        self.groups += 0 if self._codes is None else int(self._codes.max()) + 1

    def add(self, chunk: Chunk) -> None:
        positions, weights = chunk[POSITION], counts(chunk)
        self.samples += len(positions)
        terms = {
            name: np.where(weights, v * weights, 0) for name, v in chunk.items() if v.dtype.kind == "f" and v.ndim == 1
        }
        terms |= {"count": weights, "_samples": weights > 0} | self._classes(chunk)
        terms |= {ERRORS: chunk[ERRORS]} if ERRORS in chunk else {}
        units = positions if self._codes is None else self._codes[positions]
        self.buckets.add(self._first + units, terms, chunk.get(STATES))
        self._keep_worst(chunk)
        columns = self.scored.columns(chunk) if self.sink else {}
        if self.scored.fold is not None and has_one_label(chunk):
            self.suspects = self.suspects or Suspects(len(self.names))
            self.suspects.add(chunk["label"], chunk["probabilities"], columns)
        elif self.sink:
            self.sink(columns)

    def end(
        self,
        metrics: Mapping[str, float],
        preferred: Iterable[str],
        compute: Callable[[list[object]], Mapping[str, float]],
        rounding: float,
    ) -> None:
        """While the dataset is open. `metrics` are the evaluator's, and `compute` is its method."""
        if self._worst:
            rows = list(as_rows(self.scored.columns(self._worst)))
            pictures = _pictures(self.scored, self._worst[POSITION].tolist())
            for at, (row, badness) in enumerate(zip(rows, _badness(self._worst), strict=True)):
                alone = {name: column[at : at + 1] for name, column in self._worst.items()}
                self.candidates.append(_Candidate(badness, {"row": _brief(row), "picture": pictures.get(at)}, alone))
        if self._first:  # An earlier fold has chosen the headline.
            self.around = None
            return
        own = self.buckets.metrics()
        agreeing = [name for name in own if math.isclose(own[name], metrics.get(name, math.nan), rel_tol=rounding)]
        if (
            self.sink
            and "loss" not in agreeing
            and math.isfinite(own.get("loss", math.nan) + metrics.get("loss", math.nan))
        ):
            log.warning(
                f"The rows' losses give {own['loss']:.6g}, and the whole set's loss is {metrics['loss']:.6g}. The task "
                "draws random numbers, or its evaluator computes another loss than training does."
            )
        for name in preferred:
            half = self.buckets.spread(name, compute) if name in metrics and name not in agreeing else None
            if name in agreeing or half is not None:
                self.headline, self.around = name, None if half is None else (metrics[name], half)
                return

    def summary(self, split: str) -> Summary:
        """Call it once, after the last set. Rows that have waited for `suspect` are written now."""
        suspects = None
        for columns in self.suspects.marked() if self.suspects else ():
            suspects = (suspects or 0) + int(np.asarray(columns["suspect"]).sum())
            if self.sink:
                self.sink(columns)
        ranked = sorted(self.candidates, key=lambda each: -each.badness)[:_CANDIDATES]
        doubted = [
            bool(self.suspects and self.suspects.among(c.chunk["label"], c.chunk["probabilities"])[0]) for c in ranked
        ]
        return {
            "split": split,
            "samples": self.samples,
            "interval": self._interval(split),
            "classes": self._class_scores(),
            "confusion": None if self.confusion is None else self.confusion.tolist(),
            "suspects": suspects,
            "suspect": [each.shown for each, is_so in zip(ranked, doubted, strict=True) if is_so][:_SHOWN],
            "worst": [each.shown for each, is_so in zip(ranked, doubted, strict=True) if not is_so][:_SHOWN],
        }

    def _classes(self, chunk: Chunk) -> Chunk:
        """Adds to the counts by class, and returns the terms that metrics need of them."""
        confusion, terms = None, Chunk()
        if has_one_label(chunk):
            size, true, found = chunk["probabilities"].shape[1], chunk["label"], predictions(chunk)
            terms = {} if "accuracy" in chunk else {"accuracy": (found == true) * counts(chunk)}
            kept = (true >= 0) & (true < size)
            true, found = true[kept], found[kept]
            tallies = np.stack([np.bincount(each, minlength=size) for each in (true[true == found], found, true)])
            if size <= _MOST_CONFUSED:
                confusion = np.bincount(true * size + found, minlength=size**2).reshape(size, size)
        elif CONFUSION in chunk:
            each = chunk[CONFUSION]
            terms = {TALLIES: np.stack([each.diagonal(0, 1, 2), each.sum(1), each.sum(2)], 1)}
            tallies, confusion = terms[TALLIES].sum(0), each.sum(0) if each.shape[1] <= _MOST_CONFUSED else None
        elif TALLIES in chunk:
            terms, tallies = {TALLIES: chunk[TALLIES]}, chunk[TALLIES].sum(0)
        else:
            return terms
        if self.names not in ([], names := self.scored.class_names(tallies.shape[1])):
            raise ConfigError("The folds have different classes, so their rows do not fit one table. Score each run.")
        self.names, self.tallies = names, tallies if self.tallies is None else self.tallies + tallies
        self.confusion = confusion if self.confusion is None else self.confusion + confusion
        return terms

    def _keep_worst(self, chunk: Chunk) -> None:
        if "loss" in chunk or "missed" in chunk or has_one_label(chunk):
            plain = _worst_of({k: v for k, v in chunk.items() if k == POSITION or not k.startswith("_")})
            self._worst = _worst_of({k: np.concatenate([self._worst.get(k, v[:0]), v]) for k, v in plain.items()})

    def _interval(self, split: str) -> Interval | None:
        name, known = self.headline, self.buckets.metrics()
        if name and self.around:
            value, half = self.around
            edges: tuple[float, float] | None = max(value - half, 0), min(value + half, 1)
        elif name in known and name:
            value, edges = known[name], self.buckets.interval(name, self.groups or None)
        else:
            return None
        if edges is None or not all(map(math.isfinite, edges)):
            return None
        return {
            "metric": f"{split}/{name}",
            "value": value,
            "low": edges[0],
            "high": edges[1],
            "groups": self.groups or None,
        }

    def _class_scores(self) -> list[ClassScores]:
        rows = zip(self.names, *self.tallies.tolist(), strict=True) if self.tallies is not None else ()
        return [
            {
                "name": name,
                "precision": hits / found if found else None,
                "recall": hits / true if true else None,
                "count": true,
            }
            for name, hits, found, true in rows
        ]


def _badness(chunk: Chunk) -> np.ndarray:
    if "loss" in chunk:
        return np.nan_to_num(chunk["loss"].astype(float), nan=np.inf)
    if "missed" in chunk:
        return chunk["missed"] + chunk["extra"]
    labels, probabilities = chunk["label"], chunk["probabilities"]
    own = np.take_along_axis(probabilities, labels.clip(0, probabilities.shape[1] - 1)[:, None], 1)[:, 0]
    return np.where(labels >= 0, 1 - own, 0)


def _worst_of(chunk: Chunk) -> Chunk:
    order = np.argsort(-_badness(chunk), kind="stable")[:_CANDIDATES]
    return {name: column[order] for name, column in chunk.items()}


def _brief(row: Row) -> Row:
    """With the probability of the predicted class alone, and as JSON can hold it."""
    kept = {name: value for name, value in row.items() if not name.startswith("p_")}
    if (name := f"p_{row.get('prediction')}") in row:
        kept = {"label": row.get("label"), "prediction": row["prediction"], "its probability": row[name]} | kept
    plain = {k: v if isinstance(v, int | float | None) else str(v) for k, v in kept.items()}
    return finite({k: v[:_LONGEST] if isinstance(v, str) and k != "input" else v for k, v in plain.items()})


def _pictures(scored: ScoredSet, positions: list[int]) -> dict[int, str]:
    """If the inputs are images and Pillow is installed. A photo's own file shows more than what the model has seen."""
    found = {}
    for at, position in enumerate(positions if find_spec("PIL") and not is_stream(scored.dataset) else ()):
        first = next(iter(tree_leaves(scored.dataset[position])), None)
        if not (isinstance(first, Tensor) and first.ndim == 3 and len(first) in (1, 3)):
            break
        from PIL import Image

        if (path := Path(str(scored.origin(position).get("input")))).suffix.lower() in _PHOTOS and path.is_file():
            image = read_image(path)
        else:
            pixels = (stretched(first.detach().cpu()) * 255).round().byte().expand(3, -1, -1).permute(1, 2, 0)
            image = Image.fromarray(pixels.numpy())
        image.thumbnail((_SIDE, _SIDE))
        image.save(file := io.BytesIO(), kind := "jpeg" if max(image.size) > _SIDE // 2 else "png")
        found[at] = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return found

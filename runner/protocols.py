"""All that users implement. Nothing here is a base class: an object that has the members is enough.

A `Protocol` gives what a kind of component must have, and its `Members` what it may have as well.
`runner.introspection.members` reads those once, so that no other code has to ask what a user's object can do.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from torch import Tensor, nn

if TYPE_CHECKING:
    from runner.assembly.data.facts import Facts
    from runner.data.digests import Digests
    from runner.data.images.preprocessing import Preprocessing
    from runner.engine.run import Run
    from runner.loader.order import Order
    from runner.tasks.target_scaling import TargetScaling

Collate = Callable[[list[Any]], Any]
Row = dict[str, Any]  # columns by name


# Tasks


@dataclass
class Output:
    """What a task makes of one batch."""

    losses: Mapping[str, Tensor]  # means, which the loop sums
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)
    count: Tensor | int | None = None  # what the means are taken over; None: the batch's samples
    predictions: Any = None  # with `targets`, what the config's `metrics` get in validation
    targets: Any = None


class Task(Protocol):
    """With a further parameter named `run`, it gets the run."""

    def __call__(self, model: nn.Module, batch: Any) -> Output: ...


class Evaluator(Protocol):
    """Collects one rank's share of a validation. Each method gets the run if it has a parameter named `run`."""

    def update(self, model: nn.Module, batch: Any, samples: int) -> Output | None:
        """An `Output` with predictions and targets spares the config's `metrics` a second forward pass."""

    def state(self) -> Any:
        """What was collected, as plain data."""

    def compute(self, states: list[Any]) -> Mapping[str, float]:
        """The metrics, from every rank's state."""


@dataclass(frozen=True)
class TaskMembers:
    evaluator: Callable[..., Evaluator] | None = None  # makes a new one for each validation
    metric_modes: Mapping[str, str] = field(default_factory=dict)  # min or max; the first is monitored
    collate: Collate | None = None
    target_kind: Literal["class", "number"] | None = None
    check_data: "Callable[[Facts], None] | None" = None  # before the model is built
    prepare: "Callable[[nn.Module, Facts], None] | None" = None  # once it is
    release: Callable[[nn.Module], None] | None = None  # removes the hooks that `prepare` added
    predict: Callable[[nn.Module, Any], Sequence[Row | list[Row]]] | None = None  # for each input
    folds: "Callable[[], Sequence[TargetScaling]]" = list  # target scalings, folded into the exported weights
    infer: Callable[..., Any] | None = None  # with `folds`: the model's output in the target's units
    for_metrics: Callable[[Any, Any], tuple[Any, Any]] | None = None  # converts an Output's predictions and targets
    score_samples: Callable[[Output], Mapping[str, Any]] | None = None  # columns for `eval --samples`, with `loss`


@dataclass(frozen=True)
class EvaluatorMembers:
    pictures: Sequence[Tensor] = ()  # uint8, of shape (C, H, W), for the logger


# Data and models


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class MixedSource(NamedTuple):
    """One source of a corpus: a range of the data set's indices, which is drawn from by its weight."""

    name: str
    weight: float | Mapping[str, Any] | None  # a number, `phases`, or None for its size
    first: int
    size: int
    block: int  # So many neighbours are best read at about the same time.
    tokens: int
    documents: int
    held_out: int  # documents


@dataclass(frozen=True)
class DatasetMembers:
    facts: Callable[[], Mapping[str, Any]] = dict  # JSON values, for arguments that are left as `auto`
    classes: Sequence[str] | None = None
    targets: Sequence[Any] = ()  # every item's, which saves reading the items
    target_transform: Callable[[Any], Any] | None = None  # as in torchvision: `targets` are then not the items'
    tokens_per_sample: int | None = None  # for trainer.max_tokens and the log's `tokens`
    mixed_sources: Callable[[], Sequence[MixedSource]] | None = None  # of a corpus
    use_preprocessing: "Callable[[Preprocessing], None] | None" = None  # gets the model's
    geometry: Callable[[int], tuple[tuple[int, int], Tensor, Tensor]] | None = None  # an image's size, boxes and labels
    without_augmentation: "Callable[[], Dataset] | None" = None  # the same samples, for a fold to validate on
    content_digests: "Callable[[], Digests] | None" = None  # without it, a few items stand for the data
    own_order: "Callable[[Order], Order] | None" = None  # to train in, made from the plain one


@dataclass(frozen=True)
class SampleMembers:
    """Of a data set too. They may be costly properties, so only a sampler reads them."""

    sample_weights: Sequence[float] | None = None  # for sampler=weighted
    lengths: Sequence[float] | None = None  # for sampler=by_length


@dataclass(frozen=True)
class InputMembers:
    """Of the data set that `data.predict` gives. `runner replay` reads the training set's `origin` too."""

    origin: Callable[[int], Row] | None = None  # says where an input came from
    collate: Collate | None = None


@dataclass(frozen=True)
class ModelMembers:
    preprocessing: "Preprocessing | None" = None  # what its weights expect of images


class Batch(NamedTuple):
    """This rank's share of one step."""

    parts: list[tuple[Any, int]]  # what the task gets in each forward pass, with its number of samples
    samples: int  # of the global batch


class Loader(Protocol):
    """Made with a `runner.loader.source.Source`, the device and the number of workers (None for auto)."""

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        """The batches of the steps from `start` to before `stop`, on the device."""

    def ready(self) -> int:
        """How many batches wait to be taken."""

    def close(self) -> None: ...


# The rest of a run


class Policy(Protocol):
    def __call__(self, step: int, /) -> float:
        """The learning rate."""


@dataclass(frozen=True)
class PolicyMembers:
    observe: Callable[[float], None] | None = None  # gets the value of `metric` after each validation
    metric: str | None = None  # where the policy has these two as None, they are set to the monitor's
    mode: str | None = None
    concerns: Callable[[], Sequence[str]] = list  # warnings to show before the first step
    momentum_at: Callable[[int], float] | None = None  # of a step: the optimizers' momentum, or their first beta
    # Of a step. A policy that has this writes the rates into the optimizer itself, as torch's schedulers do.
    group_rates: Callable[[int], list[float]] | None = None


@dataclass(frozen=True)
class CallbackMembers:
    check_before_training: "Callable[[Run, str], None] | None" = None  # gets the run and the callback's key


@dataclass(frozen=True)
class OptimizerMembers:
    """An optimizer with both, as in the schedulefree package, is in eval mode for scoring and the final weights."""

    train: Callable[[], None] | None = None
    eval: Callable[[], None] | None = None


class Callback(Protocol):
    """Any of these methods. Each is called on every rank."""

    def at_start(self, run: "Run") -> None:
        """Also after each resume."""

    def before_update(self, run: "Run") -> None:
        """The parameters have the step's whole gradients, unscaled and not yet clipped. It may change them."""

    def after_step(self, run: "Run") -> None: ...

    def after_validation(self, run: "Run") -> None: ...

    def at_end(self, run: "Run") -> None:
        """Only when the run finishes."""


class Logger(Protocol):
    """Any of these methods. It lives on rank 0."""

    def scalars(self, step: int, values: dict[str, float]) -> None: ...

    def images(self, step: int, name: str, images: list[Tensor]) -> None:
        """They are uint8, of shape (C, H, W)."""

    def matrix(self, step: int, name: str, rows: list[list[float]]) -> None: ...

    def text(self, step: int, name: str, text: str) -> None: ...

    def graph(self, model: nn.Module, inputs: tuple[Any, ...]) -> None: ...

    def flush(self) -> None: ...

    def close(self, status: str) -> None: ...


class Stateful(Protocol):
    """A task, callback, policy or live dataset that has these is saved in checkpoints."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...

"""The plain keys of the config. Each is declared here, once: its type, default, help and the format that brought it.

conf/config.yaml and conf/launcher/torchrun.yaml get their keys from here: `python -m tests.config.write_defaults`.
The keys of a group's option are declared in its YAML file. `runner.config.reference` lists both kinds.
"""
# ruff: noqa: RUF009  # `key` returns a dataclass field.

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Annotated, Any, Literal

from runner.config.batches import Ramp
from runner.config.checks import Auto, Count, Fraction, Mode, Positive, Range, Whole, fits
from runner.config.tree import ABSENT
from runner.errors import ConfigError
from runner.system.urls import refuse_credentials


@dataclass(frozen=True)
class Key:
    type: Any  # an annotation, which `checks.fits` tests values against
    default: Any  # For a key that is newer than format 1, it or `earlier` must mean what runner did without the key.
    help: str
    since: int = 1  # the first format of stored runs that has the key
    earlier: object = ABSENT  # the value for a stored run that lacks the key, where new runs have another default


def key(default: object, help: str, since: int = 1, earlier: object = ABSENT) -> Any:
    """Declare a key as a field of a dataclass, whose annotation is the key's type."""
    return field(default_factory=lambda: copy.deepcopy(default), metadata={"key": (default, help, since, earlier)})


def _entries(words: str, *needed: str) -> Range:
    """The rule for a map of named entries: each is null, or has one of the `needed` keys."""
    return Range(words, lambda given: all(e is None or (type(e) is dict and e.keys() & needed) for e in given.values()))


def _is_node_range(text: str) -> bool:
    ends = re.fullmatch(r"([0-9]+):([0-9]+)", text)
    return ends is not None and 1 <= int(ends[1]) <= int(ends[2])


def _is_ramp(given: dict[object, object]) -> bool:
    """A step is text once it has been through JSON."""
    return all(re.fullmatch("[0-9]+", str(step)) and fits(size, Count) for step, size in given.items())


_TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".jsonl")
_LORA = ("runner.models.lora.Lora", "runner.adapters.lora.Lora")
Dates = Literal["numbers", "day_first", "month_first", "text"]
Marks = Sequence[float | str] | float | str
Precision = Literal["fp32", "tf32", "bf16", "fp16"]
DeviceType = Annotated[str, Range("such as auto, cpu or cuda, with no number after a colon", str.isidentifier)]
NodeRange = Annotated[str, Range("such as 1:4, the fewest and the most nodes", _is_node_range)]
AboveOne = Annotated[float, Range("above 1", lambda x: x > 1)]
Part = Annotated[float, Range("above 0 and below 1", lambda x: 0 < x < 1)]
Folds = Annotated[int, Range("of 2 or more", lambda x: x >= 2)]
TableFile = Annotated[str, Range("that names a table's file", lambda name: name.lower().endswith(_TABLES))]
Node = Annotated[dict, Range("with a `_target_`", lambda node: "_target_" in node or "_given_" in node)]
Adapter = Annotated[dict, Range("of adapter=lora", lambda n: n == {"_target_": None} or n.get("_target_") in _LORA)]
Renames = Annotated[dict, _entries("of named rules, each with regex and replacement", "regex")]
Updates = Annotated[dict, _entries("of named entries, each with `params`", "params")]
Schedules = Annotated[dict, _entries("of entries with `phases`", "phases", "sets")]
Sizes = Annotated[dict, Range("from steps to batch sizes, such as {0: 64, 1000: 256}", _is_ramp)]
Metrics = Annotated[dict, _entries("of named entries, each with `_target_`", "_target_")]
Frozen = Annotated[dict, _entries("of named models, each with `_target_`", "_target_", "_given_")]


@dataclass(frozen=True)
class TrainerSettings:
    epochs: Count = key(20, "The length of the run, in passes over the training set.")
    max_steps: Count | None = key(None, "The length of the run in optimizer steps. It replaces epochs.")
    accumulate: Count | Auto = key(1, "Passes per step, for gradient accumulation. auto: as few as fit.")
    clip_grad_norm: Positive | None = key(None, "Scales the gradient down when its global norm is above this.")
    precision: Precision = key("fp32", "The precision of the arithmetic. bf16 and fp16 are mixed precision.")
    compile: bool = key(False, "Compiles training with torch.compile, for a slower start and faster steps.")
    device: DeviceType = key("auto", "Where to train: cpu, cuda, mps or xpu. auto takes an accelerator if it can.")
    threads: Count | Auto = key("auto", "The CPU threads of each process. auto divides the cores among them.")
    deterministic: bool = key(False, "Uses only deterministic kernels, which a GPU needs to repeat a run exactly.")
    val_every_steps: Count | None = key(None, "Validates every so many steps. null: after each epoch.")
    parallel: Literal["ddp", "fsdp"] = key("ddp", "ddp copies the model to each device, and fsdp shards it.")
    find_unused_parameters: bool = key(False, "Lets DDP train a model that leaves some parameters unused in a step.")
    sync_batch_norm: bool = key(False, "Computes batch norm's statistics over the batches of all devices.")
    channels_last: bool | Auto = key("auto", "Uses the channels-last memory format. auto: where it suits convolutions.")
    profile: bool = key(False, "Traces five steps with torch's profiler, into the run's profile/ folder.")
    val_batches: Count | None = key(None, "Validates on only this many batches. null: on all of them.", since=2)
    val_new_tokens: Count | None = key(
        None, "The most tokens in an answer that is generated for text metrics. null: up to data.context.", since=5
    )
    max_minutes: Positive | None = key(None, "Saves and stops after this many minutes, with exit code 75.", since=2)
    max_tokens: Positive | None = key(None, "The run's length in tokens. With max_steps, the shorter holds.", since=3)
    slices: Count | None = key(None, "Cuts batches into this many parts, for equal results on any rank count.", since=3)
    activation_checkpointing: str | None = key(None, "Modules to recompute, to save memory: a regex or auto.", since=3)
    cudnn_benchmark: bool | Auto = key("auto", "Lets cuDNN pick its fastest kernels. auto: for fixed shapes.", since=3)
    cuda_graphs: bool | Auto = key("auto", "With compile, uses CUDA graphs. auto: if they need little memory.", since=4)
    stop_at: Count | None = key(None, "Saves and stops after this many steps, with exit code 75.", since=5)

    def __post_init__(self) -> None:
        if self.deterministic and self.cudnn_benchmark is True:
            raise ConfigError("trainer.cudnn_benchmark=true would undo trainer.deterministic. Set it to auto.")
        for applies, other, why in (
            (self.accumulate != 1, "accumulate=1", "a rank already runs its slices one after another"),
            (self.parallel == "fsdp", "parallel=ddp", "FSDP sums gradients in an order that depends on the ranks"),
            (self.sync_batch_norm, "sync_batch_norm=false", "each slice has norm statistics of its own"),
        ):
            if self.slices and applies:
                raise ConfigError(f"trainer.slices: {why}. Set trainer.{other}, or trainer.slices=null.")
        for applies, other, what in (
            (self.parallel == "fsdp", "parallel=ddp", "FSDP exchanges weights"),
            (self.sync_batch_norm, "sync_batch_norm=false", "synchronised batch norm exchanges statistics"),
        ):
            if self.accumulate == "auto" and applies:
                raise ConfigError(
                    f"trainer.accumulate=auto: {what} during a pass, so the other ranks would wait for ever for one "
                    f"that runs out of memory. Give trainer.accumulate a number, or set trainer.{other}."
                )

    @property
    def passes(self) -> int:
        """The forward and backward passes of a rank in one step; with `accumulate=auto`, at first."""
        return 1 if self.accumulate == "auto" else self.accumulate

    @property
    def length_key(self) -> str:
        """The key that sets the run's length, to name in messages."""
        keys = [f"trainer.{name}" for name in ("max_steps", "max_tokens") if getattr(self, name)]
        return " and ".join(keys) or "trainer.epochs"


@dataclass(frozen=True)
class CheckpointSettings:
    every_steps: Count | None = key(None, "Saves a checkpoint every so many steps.")
    every_minutes: Positive | None = key(5, "Saves a checkpoint every so many minutes.")
    keep: Count = key(3, "How many of the newest checkpoints are kept, beside the best one.")
    prefix: str | int = key("model", "The start of a checkpoint's file name, as in model_iter_100.pt.")
    infix: str | int | None = key(None, "A word to put after the prefix in a checkpoint's file name.")
    keep_every: Count | None = key(None, "Also saves every so many steps, and never deletes those.", since=2)
    changes_only: bool | Auto = key("auto", "Saves only the weights that have changed. auto: with an adapter.", since=3)
    sharded: bool | Auto = key("auto", "Each rank saves its own part. auto: under FSDP, from 256 MiB.", since=3)
    attributes: bool = key(True, "Also saves changed attributes that no state_dict has.", since=5, earlier=False)
    spread: Count | None = key(None, "Also keeps up to this many checkpoints, evenly spread over the run.", since=5)
    mirror: str | None = key(None, "Keeps a copy of the run at this URL, such as s3://bucket/run.", since=5)

    def __post_init__(self) -> None:
        refuse_credentials("checkpoint.mirror", self.mirror)
        for name, value in (("prefix", self.prefix), ("infix", self.infix)):
            if re.search(r"[/\0]", str(value)):
                raise ConfigError(f'checkpoint.{name}: {value!r} is part of a file name. Leave out the "/".')

    def file_name(self, step: int) -> str:
        infix = "" if self.infix in (None, "") else f"_{self.infix}"
        return f"{self.prefix}{infix}_iter_{step}.pt"


@dataclass(frozen=True)
class LogSettings:
    period: Count = key(20, "Logs a line every so many steps.")
    window: Count = key(20, "A logged loss is the median of this many recent steps.")
    layers: bool = key(False, "Sends each layer's gradient norm, update and largest output to the logger.", since=5)


@dataclass(frozen=True)
class MonitorSettings:
    metric: str | None = key(None, "The metric that picks the best checkpoint and ranks runs. null: the task's.")
    mode: Mode | None = key(None, "Whether that metric is best at its min or its max. null: runner works it out.")


@dataclass(frozen=True)
class EmaSettings:
    decay: Fraction | None = key(None, "Keeps a moving average of the weights with this decay, and validates that.")


@dataclass(frozen=True)
class EarlyStopSettings:
    patience: Count | None = key(None, "Ends the run after this many validations without a new best.")


@dataclass(frozen=True)
class SweepSettings:
    parallel: Count | Auto = key("auto", "How many jobs run at once. auto: as many as the GPUs hold, or else 1.")
    fail_fast: bool = key(False, "Stops the whole sweep when one job fails.")
    over: Sequence[str] = key(["seed", "data.fold"], "Jobs that differ only in these keys are averaged.", since=3)
    zip: Sequence[str] = key([], "Swept keys whose values are paired in order, instead of crossed.", since=5)
    prune: Literal["halving"] | None = key(None, "halving stops the weaker settings early.", since=3)
    prune_factor: AboveOne = key(3, "At each round of pruning, one setting in this many goes on.", since=3)
    share: bool = key(False, "Trains only once the first steps that several jobs have in common.", since=3)

    def __post_init__(self) -> None:
        if self.prune and self.share:
            raise ConfigError(
                "sweep.share makes jobs wait for one another's steps, but sweep.prune needs all jobs at each round of "
                "pruning. Choose one."
            )

    def require_plain(self, what: str) -> None:
        """Refuse pruning and sharing, which cannot work in the situation that `what` describes."""
        if self.prune or self.share:
            raise ConfigError(f"sweep.{'prune' if self.prune else 'share'} does not work {what}. Leave it out.")


@dataclass(frozen=True)
class GuardSettings:
    nonfinite: Literal["stop", "skip"] = key("stop", "Whether NaN or infinity stops the run or skips the step.")
    spike: Positive | None = key(None, "Skips a step whose loss is this many standard deviations above recent ones.")
    max_in_a_row: Count = key(25, "Ends the run as diverged when more steps than this are skipped in a row.")

    def __bool__(self) -> bool:
        return self.nonfinite == "skip" or self.spike is not None


@dataclass(frozen=True)
class DebugSettings:
    mode: Literal["smoke", "overfit", "anomaly"] | None = key(None, "The debugging mode. Set it with debug=<name>.")


@dataclass(frozen=True)
class LoaderSettings:
    batch_size: Count = key(32, "The samples in one step, over all devices and accumulation passes.")
    val_batch_size: Count | None = key(None, "The batch size of each device in validation. null: as in training.")
    num_workers: Whole | Auto = key("auto", "The processes that load data. auto: none on a CPU, up to 8 beside a GPU.")
    shuffle: bool = key(True, "Reads the training set in a new random order in each epoch.")
    drop_last: bool = key(False, "Leaves out an epoch's last batch if it is smaller than the others.")
    split_val: bool = key(True, "Divides validation among the ranks. false: each reads all of it, in order.", since=5)
    ramp: Sizes | None = key(None, "Changes the batch size at these steps. batch_size holds before the first.", since=5)

    @property
    def sizes(self) -> dict[int, int]:
        """The batch size from each step on, in the order of the steps."""
        ramp = {int(step): size for step, size in (self.ramp or {}).items()}
        return dict(sorted(({0: self.batch_size} | ramp).items()))

    @property
    def size_key(self) -> str:
        """The key that sets the batch size, to name in messages."""
        return "loader.ramp" if self.ramp else "loader.batch_size"


@dataclass(frozen=True)
class LauncherSettings:
    nproc: Count | Auto = key("auto", "The training processes (ranks) on each machine. auto: one for each GPU, or 1.")
    nnodes: Count | NodeRange = key(1, 'The number of machines, or a range such as "1:4" if they may come and go.')
    rdzv_endpoint: str | None = key(None, "The host:port of the first machine, when there are several.")
    rdzv_id: str | int = key("runner", "A name that tells apart runs which share an endpoint.")
    max_restarts: Whole = key(0, "How many times a failed run restarts from its last checkpoint.")
    timeout_minutes: Positive = key(30, "How long a process waits for the others, or for a batch, before it fails.")

    def __post_init__(self) -> None:
        if self.max_nodes > 1 and not re.fullmatch(r".+:\d+", self.rdzv_endpoint or ""):
            raise ConfigError(
                f"launcher.rdzv_endpoint: {self.rdzv_endpoint!r} is not valid with {self.nnodes} nodes. "
                "Give every node the first node's host:port."
            )

    @property
    def min_nodes(self) -> int:
        return int(str(self.nnodes).partition(":")[0])

    @property
    def max_nodes(self) -> int:
        return int(str(self.nnodes).rpartition(":")[2])

    @property
    def elastic(self) -> bool:
        """Whether nodes may leave and join. With "2:2" the run waits for one to take a lost one's place."""
        return isinstance(self.nnodes, str) and self.max_nodes > 1


@dataclass(frozen=True)
class Settings:
    seed: Whole = key(0, "Decides the first weights, the order of samples, augmentation and dropout.")
    init_from: str | None = key(
        None, "Weights to start from: a run, a checkpoint, safetensors or a state dict; or a URL."
    )
    trainer: TrainerSettings = key(TrainerSettings(), "How long, where and how the model trains.")
    checkpoint: CheckpointSettings = key(CheckpointSettings(), "When checkpoints are saved, and which are kept.")
    log: LogSettings = key(LogSettings(), "How often the loss is logged, and how it is smoothed.")
    monitor: MonitorSettings = key(MonitorSettings(), "The metric by which a run is judged.")
    ema: EmaSettings = key(EmaSettings(), "An exponential moving average of the weights.")
    early_stop: EarlyStopSettings = key(EarlyStopSettings(), "Ending a run that no longer improves.")
    sweep: SweepSettings = key(SweepSettings(), "How the jobs of --multirun are run.")
    loader: LoaderSettings = key(LoaderSettings(), "How samples are put into batches.")
    launcher: LauncherSettings = key(LauncherSettings(), "Training on several devices or machines.")
    debug: DebugSettings = key(DebugSettings(), "Short runs that help to find a fault.", since=2)
    guard: GuardSettings = key(GuardSettings(), "Skipping steps whose loss or gradient looks wrong.", since=2)
    init_rename: Renames = key({}, "Renames the weights of init_from: <name>: {regex: ..., replacement: ...}.", since=2)
    adapter: Adapter = key({"_target_": None}, "Trains small added layers in place of the model's weights.", since=3)

    def __post_init__(self) -> None:
        refuse_credentials("init_from", self.init_from)

    def without_ramp(self, step: int) -> "Settings":
        """With the batch size of `step` throughout."""
        size = Ramp(self.loader.sizes).size(step)
        return replace(self, loader=replace(self.loader, batch_size=size, ramp=None))

    @property
    def needs_base(self) -> bool:
        """Whether the run saves only the weights that changed, and so needs its initial ones to be loaded."""
        asked = self.checkpoint.changes_only
        return bool(self.adapter.get("_target_")) if asked == "auto" else asked


def _declared(section: Any, prefix: str = "", oldest: int = 1) -> Iterator[tuple[str, Key]]:
    """The keys that the fields of a dataclass declare, each section followed by its own."""
    for entry in fields(section):
        default, help, since, earlier = entry.metadata["key"]
        if is_dataclass(entry.type):
            yield entry.name, Key(_map_of(entry.type), asdict(default), help, since)
            yield from _declared(entry.type, f"{entry.name}.", since)
        else:
            yield prefix + entry.name, Key(entry.type, default, help, max(since, oldest), earlier)


def _map_of(section: Any) -> object:
    """The type of a map that sets some of the section's keys, and no others."""
    types = {entry.name: entry.type for entry in fields(section)}
    rule = Range(f"of {', '.join(types)}", lambda given: all(k in types and fits(given[k], types[k]) for k in given))
    return Annotated[dict, rule]


# Under `data`, for data=csv, and some for data=text_table. null leaves the choice to the dataset's own node.
TABLE_KEYS = {
    "header": Key(bool | None, None, "Whether a table's first row names its columns. null: it must look so.", since=2),
    "missing": Key(Marks | None, None, "More values that mean a missing cell, such as [-999, unknown].", since=2),
    "missing_target": Key(Literal["error", "drop"] | None, None, "drop leaves out rows that have no target.", since=2),
    "dates": Key(Dates | None, None, "How a table's dates are read. null: as numbers, if the order is clear.", since=2),
    "ids": Key(Literal["drop", "keep"] | None, None, "keep learns from row numbers and ids too. null: drop.", since=2),
    "split_by": Key(str | int | None, None, "A column to split by: whole groups, or the latest dates.", since=2),
    "split_as": Key(Literal["time", "group"] | None, None, "Whether split_by's column is a time or a group.", since=2),
}
# Every plain key. Those that `Settings` lacks are read where the run is assembled.
KEYS = dict(_declared(Settings)) | {
    "callbacks": Key(dict, {}, "Your code to call during training: <name>: {_target_: ...}."),
    "updates": Key(Updates, {}, "Several optimizers: <name>: {params: <regex>, optimizer: ..., task: ...}.", since=2),
    "schedules": Key(Schedules, {}, "Numbers that change with the step: <name>: {phases: [...], sets: ...}.", since=2),
    "metrics": Key(Metrics, {}, "More validation metrics: <name>: {_target_: torchmetrics.F1Score, ...}.", since=2),
    "frozen": Key(Frozen, {}, "Teachers and references, for run.frozen: <name>: {_target_: ...}.", since=5),
    "sampler": Key(Node, {"_target_": None}, "Which training samples an epoch has, and in what order.", since=2),
    "data.val": Key(dict | None, None, "The validation set, or several by name. null trains without validation."),
    "data.test": Key(Node | None, None, "A dataset on which the final weights are scored once.", since=2),
    "data.module": Key(
        Node | None, None, "A LightningDataModule, which gives the datasets and their batches.", since=5
    ),
    "data.test_path": Key(str | None, None, "For tables: a file to use as the test set.", since=2),
    "data.test_share": Key(Part | None, None, "For tables: the share of the rows to hold out for the test.", since=2),
    **{f"data.{name}": declared for name, declared in TABLE_KEYS.items()},
    "data.folds": Key(Folds | None, None, "Cuts the training data into this many cross-validation folds.", since=2),
    "data.fold": Key(Whole | None, None, "The fold to validate on, from 0. The others are trained on.", since=2),
    "data.keep_groups": Key(bool, True, "Keeps each of a dataset's `groups` in one fold.", since=5, earlier=False),
    "data.check_overlap": Key(bool, True, "Warns of held-out samples that are also in the training set.", since=5),
    "data.labels": Key(TableFile | None, None, "For image folders: a table that gives each image's class.", since=2),
    "data.file_column": Key(str | None, None, "The column of data.labels with file names. null finds it.", since=2),
    "data.label_column": Key(
        str | list[str | int] | None,
        None,
        "The column of data.labels with the classes, or a list of columns of 0 and 1. null finds it.",
        since=2,
    ),
    "data.split_folders": Key(bool, True, "Reads image folders such as train/ as splits, not as classes.", since=2),
    "data.cache": Key(bool | Auto, "auto", "Keeps decoded images on disk. auto: large JPEGs, if they fit.", since=3),
    "data.pixel_range": Key(
        list[float] | Auto | None,
        "auto",
        "Black and white in 16-bit images, such as [0, 4095]. auto measures a narrow range. null: the format's.",
        since=5,
        earlier=None,
    ),
    "data.seed_generators": Key(bool, True, "Also seeds the generators that a dataset holds.", since=5, earlier=False),
    "data.extra_fields": Key(
        bool, True, "Instructions: reads system, history, tools and all fields of a message.", since=5, earlier=False
    ),
    "data.live": Key(bool, False, "Reads the training set as it is at each step, for data that changes.", since=5),
    "data.collate": Key(dict | str | None, None, "Your function that joins samples into a batch. null stacks them."),
    "data.augment.flip": Key(bool, False, "Mirrors half of the training images from left to right."),
    "data.augment.shift": Key(Whole, 0, "Moves each training image by up to this many pixels."),
    "optimizer.no_decay": Key(bool, False, "Spares biases and norm layers from weight decay."),
    "optimizer.closure": Key(bool, False, "Gives optimizer.step a closure that repeats the passes, for SAM.", since=5),
}
# The plain keys of each section. `loader` also holds its component's own arguments.
SECTIONS = {f.name: [g.name for g in fields(f.type)] for f in fields(Settings) if is_dataclass(f.type)}
COMPONENTS = ("task", "model", "optimizer", "lr_policy", "lr_multiplier", "freezer", "loader", "logger")
NEW_GROUPS = ("adapter", "sampler", "debug")  # the config groups that are newer than format 1

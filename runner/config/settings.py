"""The plain keys of the config, typed and checked."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Annotated, Any, Literal

from runner.config.checks import Auto, Count, Fraction, Mode, Positive, Range, Whole, check_value, read_as
from runner.config.names import NAMES, DebugMode, PruneFactor, builtin_value
from runner.config.tree import put
from runner.errors import ConfigError

DeviceType = Annotated[str, Range("such as auto, cpu or cuda, with no number after a colon", str.isidentifier)]


@dataclass(frozen=True)
class TrainerSettings:
    epochs: Count = 20
    max_steps: Count | None = None
    accumulate: Count | Auto = 1
    clip_grad_norm: Positive | None = None
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    compile: bool = False
    device: DeviceType = "auto"
    threads: Count | Auto = "auto"
    deterministic: bool = False
    val_every_steps: Count | None = None
    parallel: Literal["ddp", "fsdp"] = "ddp"
    find_unused_parameters: bool = False
    sync_batch_norm: bool = False
    channels_last: bool | Auto = "auto"
    profile: bool = False
    val_batches: Count | None = None
    max_minutes: Positive | None = None
    max_tokens: Positive | None = None
    slices: Count | None = None
    activation_checkpointing: str | None = None
    cudnn_benchmark: bool | Auto = "auto"
    cuda_graphs: bool | Auto = "auto"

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
        """What sets the run's length, for messages."""
        keys = [f"trainer.{name}" for name in ("max_steps", "max_tokens") if getattr(self, name)]
        return " and ".join(keys) or "trainer.epochs"


@dataclass(frozen=True)
class CheckpointSettings:
    every_steps: Count | None = None
    every_minutes: Positive | None = 5
    keep: Count = 3
    prefix: str | int = "model"
    infix: str | int | None = None
    keep_every: Count | None = None
    changes_only: bool | Auto = "auto"
    sharded: bool | Auto = "auto"

    def __post_init__(self) -> None:
        for key, value in (("prefix", self.prefix), ("infix", self.infix)):
            if re.search(r"[/\0]", str(value)):
                raise ConfigError(f'checkpoint.{key}: {value!r} is part of a file name. Leave out the "/".')

    def file_name(self, step: int) -> str:
        infix = "" if self.infix in (None, "") else f"_{self.infix}"
        return f"{self.prefix}{infix}_iter_{step}.pt"


@dataclass(frozen=True)
class LogSettings:
    period: Count = 20
    window: Count = 20


@dataclass(frozen=True)
class MonitorSettings:
    metric: str | None = None
    mode: Mode | None = None


@dataclass(frozen=True)
class EmaSettings:
    decay: Fraction | None = None


@dataclass(frozen=True)
class EarlyStopSettings:
    patience: Count | None = None


@dataclass(frozen=True)
class SweepSettings:
    parallel: Count | Auto = "auto"
    fail_fast: bool = False
    over: Sequence[str] = field(default_factory=lambda: ["seed", "data.fold"])
    prune: Literal["halving"] | None = None
    prune_factor: PruneFactor = 3
    share: bool = False

    def __post_init__(self) -> None:
        if self.prune and self.share:
            raise ConfigError(
                "sweep.share has jobs wait for one another's steps, and sweep.prune needs them all at each rung. "
                "Choose one."
            )

    def require_plain(self, what: str) -> None:
        for key, is_on in (("prune", self.prune), ("share", self.share)):
            if is_on:
                raise ConfigError(f"sweep.{key} does not work {what}. Leave it out.")


@dataclass(frozen=True)
class GuardSettings:
    nonfinite: Literal["stop", "skip"] = "stop"
    spike: Positive | None = None
    max_in_a_row: Count = 25

    def __bool__(self) -> bool:
        return self.nonfinite == "skip" or self.spike is not None


@dataclass(frozen=True)
class DebugSettings:
    mode: DebugMode | None = None


@dataclass(frozen=True)
class LoaderSettings:
    batch_size: Count = 32
    val_batch_size: Count | None = None
    num_workers: Whole | Auto = "auto"
    shuffle: bool = True
    drop_last: bool = False


def _is_node_range(text: str) -> bool:
    ends = re.fullmatch(r"([0-9]+):([0-9]+)", text)
    return ends is not None and 1 <= int(ends[1]) <= int(ends[2])


NodeRange = Annotated[str, Range("such as 1:4, the fewest and the most nodes", _is_node_range)]


@dataclass(frozen=True)
class LauncherSettings:
    nproc: Count | Auto = "auto"
    nnodes: Count | NodeRange = 1
    rdzv_endpoint: str | None = None
    rdzv_id: str | int = "runner"
    max_restarts: Whole = 0
    timeout_minutes: Positive = 30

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
    seed: Whole
    init_from: str | None
    trainer: TrainerSettings
    checkpoint: CheckpointSettings
    log: LogSettings
    monitor: MonitorSettings
    ema: EmaSettings
    early_stop: EarlyStopSettings
    sweep: SweepSettings
    loader: LoaderSettings
    launcher: LauncherSettings
    debug: DebugSettings = DebugSettings()
    guard: GuardSettings = GuardSettings()
    init_rename: dict[str, Any] | None = None
    adapter: dict[str, Any] | None = None

    @property
    def needs_base(self) -> bool:
        """Whether the run's weights files leave out what has not changed."""
        asked = self.checkpoint.changes_only
        return bool(self.adapter and self.adapter.get("_target_")) if asked == "auto" else asked


# The plain keys of each section. `loader` also holds its component's own arguments.
SECTIONS = {f.name: [g.name for g in fields(f.type)] for f in fields(Settings) if is_dataclass(f.type)}
COMPONENTS = ("task", "model", "optimizer", "lr_policy", "lr_multiplier", "freezer", "loader", "logger")


def read_settings(config: dict[str, Any]) -> Settings:
    config = {key: copy.copy(value) for key, value in config.items()}
    for key, name in NAMES.items():
        value = builtin_value(config, key)
        if key not in SECTIONS:
            check_value(key, value, name.form)
        if "." not in key or key.partition(".")[0] in config:
            put(config, key, value)
    values = {}
    for entry in fields(Settings):
        value = config.get(entry.name)
        if entry.name in SECTIONS:
            check_value(entry.name, value, dict)
            known = {k: v for k, v in config[entry.name].items() if k in SECTIONS[entry.name]}
            value = read_as(entry.name, entry.type, known)  # type: ignore[arg-type]
        else:
            check_value(entry.name, value, entry.type)
        values[entry.name] = value
    for key in (*COMPONENTS, "data", "callbacks"):
        if not isinstance(config.get(key), dict):
            raise ConfigError(
                f"{key}: {config.get(key)!r} is not valid. "
                f"Choose an option: {key}=<name>, or in a file `- {key}: <name>` under `defaults:`."
            )
    return Settings(**values)

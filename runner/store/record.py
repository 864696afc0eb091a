"""What `run.json` holds. A run that has not begun to train has only some of it."""

from typing import Any, Literal, NotRequired, TypedDict

Status = Literal["running", "finished", "interrupted", "diverged", "failed", "paused", "pruned"]


class Best(TypedDict):
    value: float | None
    step: int


class Monitored(TypedDict):
    metric: str
    mode: str


class Git(TypedDict):
    commit: str
    branch: str
    dirty: bool  # whether a copied file differs from the commit, or is not in it
    untracked: list[str]


class Code(TypedDict):
    hash: str | None  # of the user's modules that the run uses, and of given objects; None if there are none
    files: dict[str, str]  # the digest of each of those modules' files
    copy: str  # the folder in the run's directory
    git: Git | None


class Machine(TypedDict, total=False):
    versions: dict[str, str]
    git_commit: str | None
    devices: list[str]


class Provenance(Machine, total=False):
    command: list[str]
    working_dir: str
    config_dirs: list[str]


class Resume(Machine):
    time: str
    step: int
    overrides: list[str]
    code: NotRequired[Code]


class Setup(TypedDict):
    """What decides a step, beside its number and the checkpoint before it."""

    config: dict[str, Any]
    links: dict[str, str]
    secrets: dict[str, str]
    world_size: int
    threads: int
    code: str | None  # the folder of the copy


class Stretch(TypedDict):
    until: int  # the step from which the run had another setup
    setup: Setup


class Parent(TypedDict):
    """The run that a branch was made from."""

    directory: str
    step: int
    overrides: list[str]


class Shared(TypedDict):
    """The job of the same sweep that trained this job's first steps."""

    job: str  # that one's directory, relative to this one's
    step: int


class AveragedWeights(TypedDict):
    directory: str
    step: int


class Average(TypedDict):
    """What `runner average` made the run from."""

    of: list[AveragedWeights]
    ancestors: list[str]  # the runs and files that those weights descend from
    trained_on: list[str]  # the splits with samples that one of those runs may have trained on


class Fingerprint(TypedDict):
    samples: int | None  # None: a stream with no length
    items: str  # a digest of the split
    source: str | None  # of the collection that it is cut from, whatever the seed; None: not known
    is_cut: bool
    sampled: bool  # from a few items of a user's own data set


class DataChange(TypedDict):
    step: int
    split: str
    samples: list[int | None]  # before and after
    accepted: bool


class DataRecord(TypedDict):
    splits: dict[str, Fingerprint]
    changes: list[DataChange]
    deep: NotRequired[bool]  # whether the fingerprints see inside items that are objects


class FrozenLayers(TypedDict):
    """Layers that freeze and thaw together."""

    names: list[str]  # of whole modules where possible, such as `blocks.[0-5].mlp`
    more: int  # names that are left out
    elements: int
    steps: list[tuple[int, int]]  # frozen from each first step until before each second


class FoundAttributes(TypedDict):
    """The attributes of users' objects that have changed outside any `state_dict`."""

    saved: list[str]
    unsaved: list[str]


class Progress(TypedDict, total=False):
    """What changes as the run goes."""

    step: int  # updates done
    metrics: dict[str, float | None]  # of the latest validation, and at the end of the test
    best: Best | None
    timed: tuple[int, float]  # a step, and the `run_seconds` until then
    skipped_steps: int  # that the guard left out
    stop_reason: str | None  # why it finished before its last step, or the `trainer.stop_at` that interrupted it
    attributes: FoundAttributes  # absent if there are none


class Findings(Progress, total=False):
    facts: dict[str, Any]


class Shape(Findings, total=False):
    """What is known once the run is assembled."""

    total_steps: int
    steps_per_epoch: int
    monitor: Monitored | None
    world_size: int
    threads: int
    stages: list[tuple[int, int, int]]  # each change of the frozen set: its step, trainable and frozen elements
    frozen: list[FrozenLayers]  # empty if nothing is ever frozen
    data: DataRecord
    samples: dict[str, int]  # that the metrics of each split are measured on


class RunRecord(Shape, total=False):
    format: int
    status: Status
    error: str | None
    started: str
    ended: str | None
    config: dict[str, Any]
    links: dict[str, str]
    secrets: dict[str, str]  # the keys whose values are references, which are read again
    choices: dict[str, str]
    overrides: list[str]
    env: dict[str, str]
    hydra: dict[str, Any]
    provenance: Provenance
    code: Code  # that the run began with
    resumes: list[Resume]
    history: list[Stretch]  # absent if all steps had the present setup
    parent: Parent
    shared: Shared
    average: Average

"""Whether runs are close enough in origin for a mean of their weights, and whether its scores would be honest."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn.parameter import is_lazy

from runner.assembly.blueprint import read_blueprint
from runner.assembly.data.facts import ENCODING
from runner.assembly.experiment import create
from runner.checkpoint.best_files import file_of
from runner.checkpoint.changes import fingerprints
from runner.checkpoint.files import read_checkpoint
from runner.checkpoint.init_from import initialise
from runner.config.history import history_until
from runner.config.python_objects import GIVEN
from runner.config.spec import RunSpec
from runner.errors import ConfigError, listed
from runner.inference.load import Stored
from runner.store.record import RunRecord
from runner.store.run_dir import RunDir

log = logging.getLogger(__name__)
ENSEMBLE = "For the mean of their predictions, train them as one sweep and use `runner predict SWEEP`."
_MEANINGS = {
    **{name: f"other {name}" for name in ENCODING},
    "columns": "another encoding of its table's columns",
    "alphabet": "another alphabet",
    "vocab_size": "another vocabulary",
    "tokenizer": "another tokenizer",
    "pixel_range": "another range of pixel values",
    "target_fold": "another scaling of its targets",
    "box_fold": "another scaling of its boxes",
}


def require_kinship(runs: Sequence[Stored]) -> None:
    first, *others = runs
    facts, origin, start = _record(first).get("facts", {}), ancestors(first.directory), None
    for other in others:
        for name, what in _MEANINGS.items():
            if _record(other).get("facts", {}).get(name) != facts.get(name):
                raise ConfigError(
                    f"{other.directory} has {what} than {first.directory}, so their weights mean different things. "
                    + ("Average runs on the same data." if name in ("classes", "tokenizer") else ENSEMBLE)
                )
        if not origin & ancestors(other.directory):
            start = start or _first_weights(first)
            _require_same_start(first.directory, start, other.directory, _first_weights(other))


def ancestors(directory: str | Path, seen: frozenset[str] = frozenset()) -> set[str]:
    """The run itself, and the runs and files that its weights descend from, as far as they are there to say."""
    found = {str(path := Path(directory).resolve())}
    if found <= seen or not RunDir(path).exists():
        return found
    with suppress(ConfigError):
        record = RunDir(path).read()
        found.update(record["average"]["ancestors"] if "average" in record else ())
        if (parent := record.get("parent")) and parent["step"]:
            found |= ancestors(parent["directory"], seen | found)
        if source := record["config"].get("init_from"):
            file = Path(record["provenance"]["working_dir"], Path(source).expanduser()).resolve()
            holder = file.parent.parent if file.parent.name == "checkpoints" else file.parent
            is_in_run = not file.is_dir() and RunDir(holder).exists()
            found |= ancestors(holder if is_in_run else file, seen | {str(path)})
    return found


def splits_trained_on(records: Sequence[RunRecord]) -> list[str]:
    """Of val and test, those of the first run that may have samples which another run trained on."""
    first = records[0]
    own = first["data"]["splits"] if "data" in first else {}
    found = set(first["average"]["trained_on"] if "average" in first else ())
    for record in records[1:]:
        found.update(record["average"]["trained_on"] if "average" in record else ())
        if not (own and "data" in record):  # Without fingerprints, only the config tells.
            keys = ("seed", "data")
            found.update(["val"] if any(record["config"].get(key) != first["config"].get(key) for key in keys) else [])
            continue
        theirs = record["data"]["splits"]
        train = theirs["train"]
        for split, held in own.items():
            is_held_out_too = held["items"] in (each["items"] for name, each in theirs.items() if name != "train")
            if split == "train" or is_held_out_too or train["items"] == own["train"]["items"]:
                continue
            if held["items"] == train["items"] or held["source"] is None or train["source"] in (None, held["source"]):
                found.add(split.partition(".")[0])
    return sorted(found, reverse=True)


def _record(stored: Stored) -> RunRecord:
    return RunDir(stored.directory).read()


def _first_weights(stored: Stored) -> dict[str, tuple[str, int]]:
    """A checksum and the size of each parameter before the first step. Constant ones say nothing, and are left out."""
    run, record = RunDir(stored.directory), _record(stored)
    setup = history_until(record, 1)[0]["setup"]
    as_begun = {**record, "config": setup["config"], "links": setup["links"], "secrets": setup["secrets"]}
    spec = replace(RunSpec.from_record(str(run.path), as_begun), objects=stored.objects, code=stored.code)
    with spec.surroundings(needs=("model", "task", "init_from")), torch.no_grad():
        if GIVEN in spec.config["model"]:
            if not (path := file_of(run, 0)):
                raise ConfigError(
                    f"The first weights of {run.path} were those of an object given from Python, and are no longer "
                    "stored, so runner cannot tell whether the runs share a start. Train them with the same "
                    "init_from=, or with checkpoint.spread=2, which keeps the first weights."
                )
            tensors = read_checkpoint(path)["model"].values()
            model: torch.nn.Module = torch.nn.ParameterList(
                each.clone() for each in tensors if torch.is_tensor(each) and each.is_floating_point()
            )
        else:
            model = create(read_blueprint(spec.config, spec.objects), record["facts"], ()).model
            if spec.settings.init_from:
                initialise(model, spec.settings.init_from, spec.settings.init_rename, quiet=True)
        varied = {
            name: each.numel()
            for name, each in model.named_parameters()
            if not is_lazy(each) and each.numel() and each.min() != each.max()
        }
        found = {name: (checksum, varied[name]) for name, checksum in fingerprints(model, varied).items()}
        return found or {"seed": (str(spec.settings.seed), 1)}  # All of its layers are lazy.


def _require_same_start(
    first: str, own: dict[str, tuple[str, int]], other: str, theirs: dict[str, tuple[str, int]]
) -> None:
    """Runs on a pretrained model share a start even if each drew its own head."""
    differing = [name for name in own if theirs.get(name) != own[name]]
    if 2 * sum(own[name][1] for name in differing) >= sum(size for _, size in own.values()):
        raise ConfigError(
            f"{first} and {other} share no start: they began with different weights, and the mean of such runs is no "
            "working model. Average a run's own checkpoints (--last), its branches, or runs with the same seed or "
            f"the same init_from.\n{ENSEMBLE}"
        )
    if differing:
        log.warning(f"{first} and {other} began with the same weights, except in {listed(differing, 3)}.")

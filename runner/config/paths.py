"""A run's paths. With `hydra.job.chdir` it works in its own directory, so relative paths are made absolute first."""

import glob
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.config.names import builtin_value
from runner.config.tree import flatten, select
from runner.errors import ConfigError
from runner.store.run_dir import SWEEP_FILE
from runner.system.files import refuse_url
from runner.system.urls import is_url

_DATA_PATHS: tuple[str, ...] = ("root", "path", "val_path")
_READ, _READ_BY_KEY = (*_DATA_PATHS, "images", "annotations"), ("data.test_path", "data.labels")
_HUGGINGFACE = "runner.models.huggingface.huggingface_model"
_MLFLOW = "runner.stats.trackers.MLflow"


def anchored(config: dict[str, Any], home: str, former: str | None = None) -> dict[str, Any]:
    """`config` with the paths that runner reads joined to `home`. `former` is where a moved project used to be."""

    def path(value: Any) -> Any:
        if not (value and isinstance(value, str)) or value.startswith("~"):
            return value
        return os.path.join(home, value.removeprefix(former + os.sep) if former else value)

    def patterns(value: Any) -> Any:
        if isinstance(value, list):
            return [patterns(entry) for entry in value]
        if not (value and isinstance(value, str)) or value.startswith(("~", "!")):  # An exclusion fits any folder.
            return value
        return os.path.join(glob.escape(home), value.removeprefix(glob.escape(former) + os.sep) if former else value)

    def with_files(node: Any) -> Any:
        return node | {"files": patterns(node["files"])} if isinstance(node, dict) and "files" in node else node

    def walk(node: Any) -> Any:
        if isinstance(node, list):
            return [walk(entry) for entry in node]
        if not isinstance(node, dict):
            return node
        paths = _DATA_PATHS if str(node.get("_target_")).startswith("runner.data.") else ()
        if paths and isinstance(sources := (node := with_files(node)).get("sources"), dict):
            node = node | {"sources": {name: with_files(entry) for name, entry in sources.items()}}
        paths = ("directory",) if node.get("_target_") == "runner.load" else paths
        # These are a folder where there is one, and else a name on the hub.
        either = "name" if node.get("_target_") == _HUGGINGFACE else "tokenizer" if paths else None
        if either and isinstance(name := node.get(either), str) and name != "bytes" and os.path.isdir(path(name)):
            node = node | {either: path(name)}
        return {key: path(value) if key in paths else walk(value) for key, value in node.items()}

    config = walk(config)
    if builtin_value(config, "data.test_path"):
        config["data"]["test_path"] = path(config["data"]["test_path"])
    if "init_from" in config and not is_url(config["init_from"]):
        config["init_from"] = path(config["init_from"])
    if select(config, "logger._target_") == _MLFLOW and isinstance(config["logger"].get("tracking_uri"), str):
        config["logger"]["tracking_uri"] = _absolute_uri(config["logger"]["tracking_uri"], home)
    return config


def refuse_urls(config: dict[str, Any], links: Mapping[str, str]) -> None:
    """In the paths of the built-in datasets. `links` lead to the key that the user has set."""
    for key, value in flatten(config).items():
        parent, _, name = key.rpartition(".")
        is_builtin = str(select(config, f"{parent}._target_")).startswith("runner.data.")
        is_path = (is_builtin and name in _READ) or (key in _READ_BY_KEY and builtin_value(config, key))
        if is_path and isinstance(value, str):
            typed = links.get(key, "").removeprefix("${").removesuffix("}")
            refuse_url(typed if select(config, typed, None) == value else key, value, "Download the data, or mount it.")


def anchored_env(config: Mapping[str, Any], env: Mapping[str, str], home: str) -> dict[str, str]:
    """The variables of `env` that hold a path which runner reads, made absolute."""
    if select(config, "logger._target_") != _MLFLOW:
        return {}
    return {"MLFLOW_TRACKING_URI": _absolute_uri(env.get("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db"), home)}


def _absolute_uri(uri: str, home: str) -> str:
    scheme = next((scheme for scheme in ("sqlite:///", "file:") if uri.startswith(scheme)), "")
    place = uri.removeprefix(scheme)
    is_remote = ":" in place or uri in ("", "databricks")
    return uri if is_remote else scheme + os.path.join(home, place)


def enclosing_sweep(directory: Path) -> Path | None:
    return next((parent for parent in directory.parents if (parent / SWEEP_FILE).exists()), None)


def innermost_existing(path: Path) -> str:
    return next(str(folder) for folder in (path, *path.parents) if os.path.exists(folder))


@contextmanager
def empty_folders_removed(path: Path, existing: str | None) -> Iterator[None]:
    """Afterwards remove `path` and its parents below `existing` if they are empty, so a refused run leaves nothing."""
    try:
        yield
    finally:
        for folder in (path, *path.parents):
            with suppress(OSError):
                if existing and Path(existing) in folder.parents:
                    folder.rmdir()


@contextmanager
def inside(directory: str, existing: str | None) -> Iterator[None]:
    """Make the run's directory, and work in it."""
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot write to {directory}: {error.strerror}. Choose a writable directory.") from error
    with empty_folders_removed(Path(directory), existing), chdir(directory):
        yield


@contextmanager
def inside_scratch() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch, chdir(scratch):
        yield

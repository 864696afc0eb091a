"""From the API's arguments to a `RunSpec`."""

import copy
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import yaml

from runner.config.compose import composer, make_spec
from runner.config.names import builtin_value, is_own
from runner.config.python_objects import GIVEN, argument_for, name_of, replaced_by
from runner.config.resume import resume_spec
from runner.config.spec import RunSpec
from runner.config.tree import override_key, put, select, under
from runner.errors import ConfigError
from runner.store.provenance.objects import given_code
from runner.store.run_dir import RunDir

Objects = Mapping[str, object]
_CLOSURE = "optimizer.closure"  # It says how to call an optimizer, so it applies to a given one too.


def new_spec(overrides: Sequence[str], objects: Objects, directory: str | os.PathLike[str] | None) -> RunSpec:
    _check_overrides(overrides, objects)
    if directory is not None and "hydra.run.dir" in map(override_key, overrides):
        raise ConfigError("directory= and hydra.run.dir are both set. Leave one out.")
    with composer() as hydra:
        composed = hydra.compose(overrides)
        path = os.path.expanduser(directory) if directory is not None else str(composed.hydra.run.dir)
        spec = make_spec(composed, path, sys.argv)
    for name in ("sampler", "frozen"):
        if any(under(key, name) for key in objects) and is_own(spec.config, name):
            raise ConfigError(f"{name}= would take the place of your config's own key `{name}`. Rename that key.")
    nodes: dict[str, Any] = {key: {GIVEN: name_of(value)} for key, value in objects.items()}
    if "data.train" in objects and spec.choices.get("data") == "digits" and "data" not in map(override_key, overrides):
        # The default data's validation set and file reader do not fit the user's training set.
        typed = [override_key(override) for override in overrides]
        nodes = {k: None for k in ("data.val", "data.predict") if not any(under(t, k) for t in typed)} | nodes
    if any(replaced_by(key) != key for key in objects):
        nodes = {"data.val": {}} | {key: node for key, node in nodes.items() if key != "data.val"}
    if "optimizer" in objects:
        nodes |= _beside_own_optimizer(spec)
    return _with_nodes(spec, nodes, objects)


def _beside_own_optimizer(spec: RunSpec) -> dict[str, Any]:
    """The keys that change because `optimizer=` is given."""
    nodes: dict[str, Any] = {} if is_own(spec.config, _CLOSURE) else {_CLOSURE: builtin_value(spec.config, _CLOSURE)}
    for key, link in spec.links.items():
        if (key, link) == ("lr_policy.lr", "${optimizer.lr}"):
            nodes[key] = "auto"
        elif "${optimizer." in link and not under(key, "optimizer", "updates"):
            raise ConfigError(
                f"{key} is {link}, but optimizer= takes the place of that part of the config. Give {key} a value. "
                "lr_policy.lr=auto is the learning rate of the optimizer's first group."
            )
    return nodes


def resumed_spec(run: RunDir, overrides: Sequence[str], objects: Objects) -> RunSpec | None:
    """None if the run is finished and no override extends it."""
    _check_overrides(overrides, objects)
    record = run.read()
    check_given(record["config"], objects)
    spec = resume_spec(str(run.path), record, list(overrides))
    # As on the command line, a resume may add callbacks.
    nodes = {key: {GIVEN: name_of(value)} for key, value in objects.items() if key.startswith("callbacks.")}
    return spec and _with_nodes(spec, nodes, objects)


def check_given(config: Mapping[str, Any], objects: Objects) -> None:
    """Refuse an object for a part that the stored run builds from its config."""
    for key in objects:
        node = select(config, key, None)
        if not under(key, "callbacks") and not (isinstance(node, dict) and GIVEN in node):
            val = select(config, "data.val", None) or {}
            sets = [name for name, entry in val.items() if isinstance(entry, dict) and GIVEN in entry]
            if sets and under(key, "data.val"):
                raise ConfigError(f"val= was given to this run as a dict of the sets {', '.join(sets)}. Give those.")
            has = f"builds {key} from its config" if node else f"has no {key}"
            raise ConfigError(f"{argument_for(key)}= was not given to this run, which {has}. Leave it out.")


def check_code(code: object, objects: Objects) -> None:
    if code not in (None, "current", "stored"):
        raise ConfigError(f'code: give "current" or "stored", not {code!r}.')
    if code == "stored" and objects:
        raise ConfigError(
            f'code="stored" cannot apply to {argument_for(next(iter(objects)))}=, which your current code has made. '
            "Leave it out, or make the object from the files in the run's code/."
        )


def _check_overrides(overrides: Sequence[str], objects: Objects) -> None:
    for override in overrides:
        if not isinstance(override, str):
            raise ConfigError(
                f'An override is text such as "trainer.epochs=3", not a {type(override).__name__}. '
                "Give objects by name: model=, train=, val=."
            )
        if override.startswith("-") or override == "hydra.mode=MULTIRUN":
            raise ConfigError(f"{override} is for the command line. Here, give only key=value, and sweep with a loop.")
        for key in objects:
            if under(typed := override_key(override), place := replaced_by(key)) and typed != _CLOSURE:
                raise ConfigError(f"{override} would be ignored: {argument_for(key)}= takes the place of {place}.")


def _with_nodes(spec: RunSpec, nodes: Mapping[str, Any], objects: Objects) -> RunSpec:
    """`spec` with `nodes`, which stand for the given objects, in the place of those of its config."""

    def placed(config: dict[str, Any]) -> dict[str, Any]:
        for key, node in nodes.items():
            put(config, key, copy.copy(node))
        return config

    # A link from or into a node that is gone would bring a part of it back, or break, at the next override.
    links = {k: v for k, v in spec.links.items() if not any(under(k, gone) or f"${{{gone}." in v for gone in nodes)}
    groups = {"data" if key == "data.train" else key for key in objects}
    files = {
        name: yaml.safe_dump(placed(yaml.safe_load(text)), sort_keys=False) if PurePath(name).stem == "config" else text
        for name, text in spec.hydra_files.items()
    }
    return replace(
        spec,
        config=placed(copy.deepcopy(spec.config)),
        links=links,
        choices={group: option for group, option in spec.choices.items() if group not in groups},
        hydra_files=files,
        objects=objects,
        given_code=given_code(objects),
        from_python=True,
    )

"""Keeping secrets off the disk: a run stores the `${oc.env:NAME}` that each came from, and resolves it on resume."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from runner.config.tree import ABSENT, escaped, flatten, mapped, override_key
from runner.store.redaction import MASK, redact, says_secret

ENV_SET = "hydra.job.env_set"
References = Mapping[str, str]  # by key, its value with `${oc.env:NAME}` in the place of each secret
_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?(\w+)""")


def variables(texts: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(name for text in texts for name in _VARIABLE.findall(str(text))))


def find_references(config: DictConfig, resolved: Mapping[str, Any], known: Iterable[str] = ()) -> dict[str, str]:
    """The references of all keys whose values depend on a secret variable. Those in `known` count as secret.

    It sets each variable to a marker, resolves the config again, and sees where the marker turns up.
    """
    raw, values = flatten(OmegaConf.to_container(config), lists=True), flatten(resolved, lists=True)
    names = [name for name in variables(raw.values()) if os.environ.get(name)]

    def reached(chosen: list[str]) -> dict[str, Any]:
        with environment({name: _marker(name) for name in chosen}):
            marked = {key: _select(config, key) for key in values if "${" in str(raw.get(key, "${"))}
        return {key: value for key, value in marked.items() if value != values[key]}

    # A resolver that gives something new each time differs with no variable changed.
    unsteady = reached([]) if names else {}
    names = [
        name
        for name in names
        if name in known
        or says_secret(name, True)
        or any(says_secret(key, True) for key in reached([name]) if key not in unsteady)
    ]
    references = {}
    for key, value in reached(names).items() if names else ():
        plain, reference = str(value), escaped(str(value))
        for name in names:
            plain = plain.replace(_marker(name), os.environ[name])
            reference = reference.replace(_marker(name), reference_to(name))
        if plain == values[key]:
            references[key] = reference
        elif key in raw and (key not in unsteady or plain != str(value)):  # A resolver has worked on the secret.
            references[key] = raw[key]
    return references


def refer_to_copies(composed: DictConfig) -> None:
    """`hydra.job.env_copy` has Hydra write values into the config. Put references in the place of secret ones."""
    job = composed.hydra.job
    with flag_override(job.env_set, "readonly", False):
        for name in job.env_copy:
            if says_secret(name, True):
                job.env_set[name] = reference_to(name)


def concealed(tree: dict[str, Any], references: References, prefix: str = "") -> dict[str, Any]:
    """`tree` with each secret replaced by its reference, as it is stored."""
    return mapped(tree, references.get, prefix)


def revealed(tree: dict[str, Any], references: References, prefix: str = "") -> dict[str, Any]:
    """A stored `tree` with its references resolved. One that cannot be resolved stays, since it may not be needed."""
    if not references:
        return tree
    config = OmegaConf.create(concealed(escaped(tree), references, prefix))

    def read(key: str, stored: Any) -> Any:
        value = _select(config, key.removeprefix(f"{prefix}.")) if key in references else ABSENT
        return stored if value is ABSENT else value

    return mapped(tree, read, prefix)


def typed_in_clear(config: Mapping[str, Any], references: References | None = None) -> dict[str, str]:
    """By key, the secrets that the user wrote into the config itself, not through an environment variable."""
    return {
        key: str(value)
        for key, value in flatten(config, lists=True).items()
        if (type(value) is str or (type(value) is int and "pass" in key))
        and value not in ("", "auto")
        and key not in (references or {})
        and says_secret(key)
        and not key.endswith("_target_")
        and not variables([value])
    }


def masked(config: dict[str, Any]) -> dict[str, Any]:
    """A stored config as a report or a logger may show it: without what was typed in clear."""
    typed = typed_in_clear(config)
    values = dict.fromkeys(typed.values(), MASK)
    return mapped(config, lambda key, v: MASK if key in typed else redact(v, values) if isinstance(v, str) else v)


def masked_words(words: Iterable[str], values: Mapping[str, str]) -> list[str]:
    """Overrides or a command line, with the secret `values` masked, and any value of a key or flag like `password`."""
    shown, follows_flag = [], False
    for word in words:
        name, equals, value = word.partition("=")
        is_secret = says_secret(override_key(name).lstrip("-"))
        if follows_flag and not word.startswith("-"):
            shown.append(MASK)
        elif equals and is_secret and "${" not in value and value.lower() not in ("", "null", "true", "false", "auto"):
            shown.append(f"{name}={MASK}")
        else:
            shown.append(redact(word, dict.fromkeys(values, MASK)))
        follows_flag = is_secret and not equals and word.startswith("--")
    return shown


def masked_hydra(node: dict[str, Any], values: Mapping[str, str]) -> dict[str, Any]:
    """Hydra's node with secrets masked where it repeats the overrides."""

    def mask(key: str, value: Any) -> Any:
        repeats = key.startswith(("overrides.", "job.override_dirname")) and isinstance(value, str)
        return ",".join(masked_words(value.split(","), values)) if repeats else value

    return mapped(node, mask)


def unset_tolerated(references: References) -> AbstractContextManager[None]:
    """Inside, a secret variable that is not set resolves to its own reference."""
    return environment({name: reference_to(name) for name in variables(references.values()) if name not in os.environ})


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    saved = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - saved.keys():
            os.environ.pop(name, None)
        os.environ.update(saved)


def reference_to(name: str) -> str:
    return f"${{oc.env:{name}}}"


def _marker(name: str) -> str:
    return f"runner_secret_{name}_terces"


def _select(config: DictConfig, key: str) -> Any:
    with suppress(OmegaConfBaseException):
        value = OmegaConf.select(config, key, default=ABSENT)
        if value is not ABSENT:
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    return ABSENT

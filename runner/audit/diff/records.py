"""What two runs' records say is different: config, code, data, packages and hardware."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from runner.audit.rerun import Past
from runner.config.history import history_until
from runner.config.names import as_stored, with_defaults
from runner.config.secrets import masked
from runner.config.tree import flatten
from runner.store.record import Code, Machine, Setup

Facts = Mapping[str, object]
Differences = dict[str, dict[str, tuple[object, object]]]  # by subject and name: the value in A, and that in B
_OBJECTS = "given objects"


def differences(one: Past, other: Past) -> Differences:
    """A value that has changed during a run is a text with each value and its first step."""
    found: Differences = {}
    for (subject, first), second in zip(_subjects(one).items(), _subjects(other).values(), strict=True):
        pairs = {name: (first.get(name), second.get(name)) for name in {**first, **second}}
        found[subject] = {name: pair for name, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}
    if len(found["code"]) > 1:  # The hash also covers the files.
        found["code"].pop(_OBJECTS, None)
    return found


def _subjects(past: Past) -> dict[str, Facts]:
    record, setups, processes = past.record, list(_setups(past)), list(_processes(past))
    configs = (
        (step, flatten(masked(with_defaults(as_stored(setup["config"], record["format"]))))) for step, setup in setups
    )
    hardware = _over_time(
        (step, {"devices": ", ".join(dict.fromkeys(machine.get("devices", ()))) or None})
        for step, machine, _ in processes
    )
    hardware |= _over_time((step, {"processes": s["world_size"], "threads": s["threads"]}) for step, s in setups)
    return {
        "config": {key: value for key, value in _over_time(configs).items() if value != {}},
        "code": _over_time(
            (step, {**code["files"], _OBJECTS: code["hash"]} if code else {}) for step, _, code in processes
        ),
        "data": _data(past),
        "packages": _over_time((step, _packages(past, machine, code)) for step, machine, code in processes),
        "hardware": hardware,
    }


def _setups(past: Past) -> Iterator[tuple[int, Setup]]:
    first = 0
    for stretch in history_until(past.record, max(past.steps, 1)):
        yield first, stretch["setup"]
        first = stretch["until"]


def _processes(past: Past) -> Iterator[tuple[int, Machine, Code | None]]:
    yield 0, past.record["provenance"], past.record.get("code")
    for resume in past.record["resumes"]:
        yield resume["step"], resume, resume.get("code")


def _packages(past: Past, machine: Machine, code: Code | None) -> Facts:
    found: dict[str, object] = {}
    if code:
        with suppress(OSError):
            lines = (past.run.path / code["copy"] / "packages.txt").read_text(encoding="utf-8").splitlines()
            found = {name: version for name, _, version in (line.partition("==") for line in lines)}
    return found | machine.get("versions", {})


def _data(past: Past) -> Facts:
    if not (data := past.record.get("data")):
        return {}
    found = {}
    for split, known in data["splits"].items():
        count = "" if known["samples"] is None else f"{known['samples']:,} samples, "
        steps = [str(change["step"]) for change in data["changes"] if change["split"] == split]
        found[split] = f"{count}fingerprint {known['items'][:8]}" + f", changed at step {', '.join(steps)}" * bool(
            steps
        )
    return found


def _over_time(stretches: Iterable[tuple[int, Facts]]) -> dict[str, object]:
    kept: dict[int, Facts] = {}
    for step, facts in stretches:  # A resume may go back to an earlier step.
        kept = {first: earlier for first, earlier in kept.items() if first < step} | {step: facts}
    found = {}
    for name in dict.fromkeys(name for facts in kept.values() for name in facts):
        turns: list[tuple[int, object]] = []
        for step, facts in kept.items():
            if not turns or repr(turns[-1][1]) != repr(facts.get(name)):
                turns.append((step, facts.get(name)))
        later = "".join(f", from step {step} {value}" for step, value in turns[1:])
        found[name] = f"{turns[0][1]}{later}" if later else turns[0][1]
    return found

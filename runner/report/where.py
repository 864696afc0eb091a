"""`--where`: choosing runs by their config, metrics, tags, status and dates."""

import operator
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from runner.config.names import with_defaults
from runner.config.secrets import masked
from runner.config.tree import flatten
from runner.errors import ConfigError, listed, suggestion
from runner.report.runs import StoredRun, differences, find_runs, identity
from runner.report.spent import QUANTITIES, spent
from runner.store.tags import read_tags
from runner.system.terminal import printable

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISON = re.compile(r"\s*([^<>=!]+?)\s*(<=|>=|!=|==?|<|>)\s*(.*?)\s*", re.DOTALL)
_TIMES = ("started", "ended")
_SCHEDULED = ("lr", "batch_size")  # Whoever types one means the config's key, and not the log's latest value.


def matching(runs: Sequence[StoredRun], expressions: Iterable[str] | None) -> list[StoredRun]:
    """The runs of which every comparison is true. A run that lacks the name never matches."""
    conditions = [Condition(expression) for expression in expressions or ()]
    if not conditions or not runs:
        return list(runs)
    facts = [_facts(run, {condition.name for condition in conditions}) for run in runs]
    for condition in conditions:
        condition.check_names(facts)
    return [run for run, own in zip(runs, facts, strict=True) if all(each.holds(own) for each in conditions)]


def find_matching(directories: Iterable[str], expressions: Sequence[str] | None) -> list[StoredRun]:
    """For the commands that need at least one run."""
    return _at_least_one(find_runs(directories), expressions)


def find_ranked(directories: Iterable[str], expressions: Sequence[str] | None) -> list[StoredRun]:
    """The same for a leaderboard, whose means are biased if a setting's repeats are chosen by their scores."""
    found = _at_least_one(runs := find_runs(directories), expressions)
    metrics = {"loss", *(name for run in runs for name in run.record.get("metrics", {}))}
    if by_score := [each for each in expressions or () if Condition(each).name in metrics]:
        rest = matching(runs, [each for each in expressions or () if each not in by_score])
        settings = {run.path: identity(config) for run, config in zip(rest, differences(rest), strict=True)}
        shown = {settings.pop(run.path) for run in found}
        if dropped := [run.path for run in rest if run.status == "finished" and settings.get(run.path) in shown]:
            message = f"--where {' and '.join(by_score)} keeps only some repeats of a setting, which biases its mean."
            print(printable(f"Warning: {message} Left out: {listed(dropped)}."), file=sys.stderr)
    return found


def _at_least_one(runs: list[StoredRun], expressions: Sequence[str] | None) -> list[StoredRun]:
    if not (found := matching(runs, expressions)):
        raise ConfigError(f"None of the {len(runs)} runs has {' and '.join(expressions or ())}. Loosen --where.")
    return found


def _facts(run: StoredRun, wanted: set[str]) -> dict[str, object]:
    config = run.record.get("config")
    tags = read_tags(run.path)  # This refuses a damaged file, whose run would otherwise match tag!=keep.
    facts = {
        **run.record.get("metrics", {}),
        **({} if config is None else flatten(with_defaults(masked(config), as_if_new=True))),
        **run.choices,
        **{name: run.record.get(name) for name in (*_TIMES, "step")},
        "status": run.status,
        "tag": tags.names,
        "note": tags.note,
    }
    costs = {name: spent(run, name, run.record.get("step", 0)) for name in wanted.intersection(QUANTITIES)}
    facts = {name: cost for name, cost in costs.items() if cost is not None} | facts
    # run.json has no training loss, and lags behind a run that is going.
    is_current = run.status != "running"
    if unknown := wanted - facts.keys() | (set() if is_current else wanted & run.record.get("metrics", {}).keys()):
        logged = {name: value for row in run.series() for name, value in row.items() if name not in _SCHEDULED}
        facts = logged | facts | {name: logged[name] for name in unknown & logged.keys()}
    return facts


class Condition:
    def __init__(self, expression: str) -> None:
        if not (parts := _COMPARISON.fullmatch(expression)):
            raise ConfigError(
                f'--where: "{expression}" is no comparison. Write a name, one of = != < <= > >=, and a value, '
                "in quotes for the shell: --where 'optimizer.lr<0.01'"
            )
        self.expression = expression
        self.name, self.sign, self.text = parts.groups()
        self.value: object = self.text
        with suppress(YAMLError, OmegaConfBaseException):  # Typed as in an override, so 1e-3 is a number.
            self.value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={self.text}"]))["value"]  # type: ignore[index,call-overload]
        if re.search(r"^[<>=]|\s(and|or|&&?|\|\|?)\s.*[<>=]|,\s*[\w./]+\s*[<>=]", self.text) and self.name != "note":
            raise self._error("give one comparison, with one of = != < <= > >=. Repeat --where for several.")

    def check_names(self, facts: Sequence[dict[str, object]]) -> None:
        names = {name for own in facts for name in own}
        if self.name not in names:
            raise self._error(f'no run has "{self.name}". {suggestion(self.name, names)}')
        if self.name == "tag" and self.sign not in _ORDERS:  # A misspelt tag!=keep would choose every run.
            tags = {tag for own in facts if isinstance(found := own["tag"], tuple) for tag in found}
            if self.text not in tags:
                raise self._error(f'no run has the tag "{self.text}". {suggestion(self.text, tags)}')

    def holds(self, facts: dict[str, object]) -> bool:
        if self.name not in facts:
            return False
        found = facts[self.name]
        if self.name in _TIMES:
            return self._holds_at(found)
        if self.sign not in _ORDERS:
            is_equal = self.text in found if isinstance(found, tuple) else found in (self.text, self.value)
            return is_equal != (self.sign == "!=")
        if self.name in ("tag", "note", "status") or not isinstance(self.value, int | float):
            raise self._error(f"{self.sign} compares numbers and dates. Use = or != for text.")
        return isinstance(found, int | float) and _ORDERS[self.sign](found, self.value)

    def _holds_at(self, timestamp: object) -> bool:
        """A date alone stands for its whole day, in this machine's time zone."""
        try:
            limit = datetime.fromisoformat(self.text).astimezone()
        except ValueError:
            raise self._error("write a date as 2026-12-01, or with a time as 2026-12-01T14:30.") from None
        if not isinstance(timestamp, str):
            return False
        time = datetime.fromisoformat(timestamp).astimezone()
        compare = _ORDERS.get(self.sign, operator.ne if self.sign == "!=" else operator.eq)
        with suppress(ValueError):
            return compare(time.date(), date.fromisoformat(self.text))
        return compare(time, limit)

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"--where {self.expression}: {problem}".rstrip())

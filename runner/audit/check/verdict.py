"""What the checks find."""

import textwrap
from dataclasses import asdict, dataclass
from typing import NamedTuple

from runner.system.terminal import printable

NAMES = (
    *("batch_mixing", "future_leak", "no_gradient", "eval_randomness"),
    *("first_loss", "loss_broadcast", "overlap", "resume"),
)
_WORDS = {True: "passed", False: "FAILED", None: "n/a"}


class Verdict(NamedTuple):
    passed: bool | None  # None: the check does not apply
    detail: str


@dataclass
class Finding:
    check: str
    passed: bool | None
    detail: str

    def __str__(self) -> str:
        head = f"{_WORDS[self.passed]:<8}{self.check:<17}"
        text, indent = printable(self.detail), " " * len(head)
        return head + f"\n{indent}".join(textwrap.wrap(text, 95, break_long_words=False, break_on_hyphens=False))


@dataclass
class Checks:
    """What `runner.check` has found. It is true if no check has failed."""

    findings: list[Finding]

    def __bool__(self) -> bool:
        return all(finding.passed is not False for finding in self.findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))

    def as_json(self) -> list[dict[str, object]]:
        return list(map(asdict, self.findings))

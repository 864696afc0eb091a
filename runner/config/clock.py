"""The length of a run, in steps."""

import math
from dataclasses import dataclass

from runner.errors import ConfigError

RUNGS = 2


@dataclass(frozen=True)
class Clock:
    total_steps: int
    steps_per_epoch: int

    @property
    def epochs(self) -> int:
        """The epochs that the run begins."""
        return math.ceil(self.total_steps / self.steps_per_epoch)

    def require_epochs(self, what: str) -> None:
        """Called when the key `what` is given in epochs. The subclass for a stream of unknown length refuses that."""

    def steps(self, epochs: float, key: str = "lr_policy") -> int:
        if epochs:
            self.require_epochs(key)
        return round(epochs * self.steps_per_epoch)

    def either(self, steps: int | None, epochs: float | None, keys: str) -> int | None:
        """A length given in one of the two units, or None. `keys` names the two for the error."""
        if steps is not None and epochs is not None:
            raise ConfigError(f"{keys} are both set ({steps} and {epochs}). Set one of them to null.")
        return steps if epochs is None else self.steps(epochs, keys.rpartition(" and ")[2])


@dataclass(frozen=True)
class Rung:
    """A point at which a sweep prunes: the validation nearest to the run's length / factor², then length / factor."""

    number: int  # 0 or 1
    factor: float

    def step(self, clock: Clock, val_every_steps: int | None) -> int:
        """Two rungs never share a validation, so in a short run a rung may fall on the last step."""
        period, validations = val_every_steps or clock.steps_per_epoch, 0
        for number in range(self.number + 1):
            validations = max(validations + 1, round(clock.total_steps / self.factor ** (RUNGS - number) / period))
        return min(validations * period, clock.total_steps)

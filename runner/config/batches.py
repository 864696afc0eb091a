"""Where each step's batch lies in the data, and the samples and tokens so far, when the batch size may change."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

# Facts in run.json. A step's place in the data follows from all earlier batches, whichever process took them.
BATCH_SIZES = "batch_sizes"  # pairs of a step and the batch size from then on
DATA_SIZES = "data_sizes"  # a list of `DataSize`
SAMPLER_BATCH_SIZE = "sampler_batch_size"  # in place of the first batch size; None if the sampler's batches vary
SAMPLE_FLOPS = "sample_flops"  # a list of `SampleFlops`


class DataSize(TypedDict):
    """The training data from one step on. A resume with --accept-data may change it."""

    step: int
    samples: int | None  # in an epoch; None: every batch is full
    tokens: int | None  # in a sample


class SampleFlops(TypedDict):
    """The forward and backward pass of one training sample, from one step on."""

    step: int
    frozen: int  # a checksum of the frozen parameters' names
    flops: float | None
    why: str | None  # there is no count


class Place(NamedTuple):
    epoch: int
    start: int  # in that epoch
    before: int  # the samples of all earlier steps


class Ramp:
    """Cuts epochs of `epoch` samples into batches. Each size goes on where the one before has stopped."""

    def __init__(self, sizes: Mapping[int, int], epoch: int | None = None, drop_last: bool = False) -> None:
        """`sizes` maps a step to the batch size from then on, and has step 0. Without `epoch` the data never ends."""
        self.steps, self.epoch, self.drop_last = sorted(sizes), epoch, drop_last
        self.sizes = [sizes[step] for step in self.steps]
        self._places = [Place(0, 0, 0)]
        for index, step in enumerate(self.steps[1:]):
            self._places.append(self._place(index, step))

    def size(self, step: int) -> int:
        """That of a full batch. An epoch's last batch may be smaller."""
        return self.sizes[bisect_right(self.steps, step) - 1]

    def place(self, step: int) -> Place:
        return self._place(bisect_right(self.steps, step) - 1, step)

    def locate(self, step: int) -> tuple[int, int, int]:
        """The step's epoch, and the start and size of its batch in that epoch."""
        (epoch, start, _), size = self.place(step), self.size(step)
        return epoch, start, min(size, self.epoch - start) if self.epoch else size

    def step_of(self, position: int) -> int:
        """The step whose batch has this position, in data that never ends."""
        index = bisect_right(self._places, position, key=lambda place: place.before) - 1
        return self.steps[index] + (position - self._places[index].before) // self.sizes[index]

    def describe(self) -> str:
        later = (f", {size} from step {step:,}" for step, size in zip(self.steps[1:], self.sizes[1:], strict=True))
        return f"{self.sizes[0]}{''.join(later)}"

    def _place(self, index: int, step: int) -> Place:
        (epoch, start, before), size, steps = self._places[index], self.sizes[index], step - self.steps[index]
        if self.epoch is None or steps < (left := self._batches(self.epoch - start, size)):
            return Place(epoch, start + steps * size, before + steps * size)
        per_epoch = self._batches(self.epoch, size)
        epochs, steps = divmod(steps - left, per_epoch)
        before += min(left * size, self.epoch - start) + epochs * min(per_epoch * size, self.epoch)
        return Place(epoch + 1 + epochs, steps * size, before + steps * size)

    def _batches(self, samples: int, size: int) -> int:
        return samples // size if self.drop_last else -(-samples // size)


class Tally:
    """What a run has trained on. Each step counts with the batch size and the data that it had."""

    def __init__(self, sizes: Mapping[int, int], data: Sequence[DataSize], drop_last: bool = False) -> None:
        self.data, self.batches = data, Ramp(sizes)
        self.changes = {*sizes, *(each["step"] for each in data)} - {0}  # steps with more or less work than the last
        ends = [*(each["step"] for each in data[1:]), None]
        self._ramps = [
            Ramp({step: size for step, size in sizes.items() if end is None or step < end}, each["samples"], drop_last)
            for each, end in zip(data, ends, strict=True)
        ]

    def before(self, step: int) -> tuple[int, int]:
        """The samples and the tokens of all steps before `step`."""
        samples = tokens = 0
        for each, ramp in reversed(list(zip(self.data, self._ramps, strict=True))):
            if each["step"] < step:
                count, step = ramp.place(step).before - ramp.place(each["step"]).before, each["step"]
                samples, tokens = samples + count, tokens + count * (each["tokens"] or 0)
        return samples, tokens

    def full_batch_tokens(self, step: int) -> int:
        width = next(each["tokens"] for each in reversed(self.data) if each["step"] <= step)
        return self.batches.size(step) * (width or 0)

    def steps_for(self, tokens: float) -> int:
        """The fewest steps that have so many tokens."""
        most = self.data[-1]["step"] + int(tokens) + 1
        return bisect_left(range(most), tokens, key=lambda step: self.before(step)[1])

"""`checkpoint.spread`: which steps to save, and which of the older checkpoints to keep."""

from collections.abc import Collection

_EARLIEST_SHARE = 8  # Any run may be cut short. One that does an eighth of its steps still has its spread.


class Spread:
    """The steps lie on an even grid over the run, and on such grids over its first half, its first quarter and so on.

    Only the finest grid that spans the steps so far is kept, so a run that ends early has even checkpoints too.
    Nothing is remembered, and so a resume may change the count or the length.
    """

    def __init__(self, count: int, total_steps: int, shortest: int | None = None, with_start: bool = False) -> None:
        """`shortest` is the step at which early stopping can first end the run.

        `with_start`: step 0 is one of the `count`, because nothing can build the first weights again.
        """
        first = 0 if with_start else 1
        halvings = max(_EARLIEST_SHARE, total_steps // (shortest or total_steps)).bit_length()
        self.total_steps, places = total_steps, range(first, first + min(count, total_steps))
        self.grids = [[n * total_steps // (places.stop << halved) for n in places] for halved in range(halvings)]
        self.steps = {step for grid in self.grids for step in grid}

    def kept(self, saved: Collection[int], step: int) -> set[int]:
        """Of the `saved` steps, the nearest to each point that the run has reached after `step` updates."""
        spanning = [grid for halved, grid in enumerate(self.grids) if step << halved < self.total_steps]
        points = [point for point in (spanning or self.grids[:1])[-1] if point <= step]
        return {min(saved, key=lambda own: (abs(own - point), own)) for point in points}

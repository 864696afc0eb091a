"""Train for a few steps at rising learning rates, then show the loss and suggest one. No run is saved."""

import json
import math
from typing import TYPE_CHECKING

from runner.cli.arguments import add_config_flags, parser_for
from runner.cli.chart import chart, for_screen
from runner.cli.plan import dry_run, dry_spec
from runner.config.names import builtin_value
from runner.errors import ConfigError
from runner.system.terminal import console

if TYPE_CHECKING:
    from runner.assembly.trials.find_lr import Search


def main(arguments: list[str]) -> int:
    parser = parser_for("find-lr", __doc__)
    parser.add_argument("overrides", nargs="*", help="as for training")
    parser.add_argument("--start", type=float, default=1e-6, help="the first learning rate (default: %(default)g)")
    parser.add_argument("--end", type=float, default=10.0, help="the last learning rate (default: %(default)g)")
    parser.add_argument("--steps", type=int, default=100, help="how many learning rates to try (default: %(default)d)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_config_flags(parser)
    options = parser.parse_intermixed_args(arguments)
    if not 0 < options.start < options.end < math.inf:
        raise ConfigError(
            f"--start {options.start:g} and --end {options.end:g}: --start must be above 0, and --end above --start."
        )
    spec = dry_spec(options)
    from runner.assembly.lightning.adopt import adopted
    from runner.assembly.trials.find_lr import FEWEST, find_lr

    if options.steps < FEWEST:
        raise ConfigError(
            f"--steps: {options.steps} are too few to tell a falling loss from noise. Give {FEWEST} or more."
        )
    with dry_run(spec):
        search = find_lr(adopted(spec).config, options.start, options.end, options.steps)
    if options.json:
        print(json.dumps(search.as_json()))
    else:
        console().print(for_screen(_described(search)), soft_wrap=True)
        updates = builtin_value(spec.config, "updates").values()
        if search.suggestion and any(entry and entry.get("optimizer") for entry in updates):
            print(
                "Updates with a learning rate of their own kept their proportion to optimizer.lr. Scale them with it."
            )
    return 0


def _described(search: "Search") -> str:
    if not search.rates:
        return "No batch gave a loss. Check the task's count."
    rates, losses, lowest = search.rates, search.smoothed, search.lowest
    low, high = min(losses), max(losses[: (lowest or len(losses)) + 1])
    # The rise at the end would flatten the rest, so it is cut off.
    lines = ["Smoothed loss", chart(losses, low, high, "rate", f"{rates[0]:.2g}", f"{rates[-1]:.2g}")]
    if search.diverged:
        lines.append(f"The loss diverged after {len(rates)} steps, at a rate of {rates[-1]:.2g}.")
    if lowest is None:
        advice = "Lower --start, or raise --steps." if search.diverged else "Raise --steps, --end or loader.batch_size."
        return "\n".join(
            [*lines, f"The loss did not fall by more than its noise, so no learning rate is suggested. {advice}"]
        )
    lines.append(f"It was lowest, {losses[lowest]:.4g}, at a rate of {rates[lowest]:.2g}.")
    if lowest == len(rates) - 1 and not search.diverged:
        lines.append("It was still falling there, so a greater --end may find a better learning rate.")
    return "\n".join([*lines, f"Suggestion, a tenth of that: optimizer.lr={search.suggestion:g}"])

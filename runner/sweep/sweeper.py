"""`hydra/sweeper=optuna`: from Hydra's sweep syntax to a search that is stored in the sweep's directory."""

import json
import logging
from itertools import product
from typing import Any, Literal

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, Transformer
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from runner.config.amend import job_links
from runner.config.checks import Count, Whole, check_arguments
from runner.config.names import builtin_value
from runner.config.tree import flatten, under
from runner.errors import ConfigError, require
from runner.sweep.code import todays_code
from runner.sweep.directory import freeze

log = logging.getLogger(__name__)


class SearchSweeper:
    def __init__(
        self, n_trials: Count = 20, sampler: Literal["tpe", "random"] = "tpe", seed: Whole = 0, params: Any = None
    ) -> None:
        self.options = {"n_trials": n_trials, "sampler": sampler, "seed": seed}
        self.params = params or {}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        check_arguments("hydra.sweeper", SearchSweeper, self.options)
        self.context, self.config = hydra_context, config
        self.launcher: Any = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        require("optuna", "optuna")
        from runner.sweep.pool import finish
        from runner.sweep.search import Search

        texts = [f"{key}={value}" for key, value in self.params.items()] + arguments
        parsed = OverridesParser.create(self.context.config_loader).parse_overrides(texts)
        overrides = {override.key_or_group: override for override in parsed}.values()
        fixed = [o.input_line for o in overrides if not o.is_sweep_override()]
        swept = [o for o in overrides if o.is_sweep_override()]
        over = builtin_value(OmegaConf.to_container(self.config), "sweep.over")  # type: ignore[arg-type]
        if swept and all(o.key_or_group in over for o in swept):
            names, over = ", ".join(o.key_or_group for o in swept), []
            log.warning(
                f"Nothing else is searched, so the trials search over {names}, although sweep.over would otherwise "
                "treat those values as repeats."
            )
        space = {o.get_key_element(): _dimension(o) for o in swept if o.key_or_group not in over}
        repeats = list(map(list, product(*(_repeats(o) for o in swept if o.key_or_group in over))))
        if not space:
            raise ConfigError("hydra/sweeper=optuna has nothing to search. Try 'optimizer.lr=interval(0.01,1)'.")
        options_of = self.context.config_loader.get_group_options
        groups = [key for key in space if "choices" in space[key] and options_of(key.lstrip("+"))]

        # Each mix of group options is composed now, so that later trials do not depend on conf/ staying as it is.
        bases, corners = {}, []  # `corners` are jobs at the two ends of the ranges, to check the config with.
        for options in product(*(space[key]["choices"] for key in groups)):
            for end in (0, -1):
                values = {key: (d.get("choices") or [d["low"], d["high"]])[end] for key, d in space.items()}
                values |= dict(zip(groups, options, strict=True))
                composed = self.launcher.compose([*fixed, *repeats[end], *(f"{k}={v}" for k, v in values.items())], 0)
                corners.append(self.launcher.spec(composed))
            written = flatten(OmegaConf.to_container(composed), lists=True)
            links = job_links({key: value for key, value in written.items() if not under(key, "hydra")})
            bases[json.dumps(options)] = freeze(corners[-1]) | {"job_links": links}
        if corners[0].config["data"].get("val") is None and not builtin_value(corners[0].config, "data.folds"):
            raise ConfigError("A search needs a validation metric, and data.val is not set. Add a validation set.")
        settings = corners[0].settings.sweep
        if settings.share:
            raise ConfigError("sweep.share needs all jobs in advance, and a search draws them as it goes. Use a grid.")
        keep_code = todays_code(corners)
        mode = self.launcher.check(corners, [f"({' '.join(corner.to_record()['overrides'])})" for corner in corners])
        if mode is None:
            raise ConfigError("monitor.mode: a search must know which way is better. Set it to min or max.")
        sweep = self.launcher.sweep
        keep_code(sweep.path)
        self.launcher.save_config(corners)
        search = self.options | {"mode": mode, "fixed": fixed, "space": space, "groups": groups, "bases": bases}
        search |= {"repeats": repeats, "prune_factor": settings.prune and settings.prune_factor}
        sweep.update(search=search, sweep=vars(settings))
        log.info(f"Sweep directory: {sweep.path}")
        if repeats != [[]]:
            log.info(f"sweep.over: each trial is the mean of {len(repeats)} jobs.")
        if settings.prune:
            finish(sweep, settings)
        else:
            Search(sweep).run(self.launcher.run)


def _repeats(override: Override) -> list[str]:
    if isinstance(override.value(), IntervalSweep):
        raise ConfigError(
            f"{override.input_line}: sweep.over makes {override.key_or_group} a repeat, which takes a list of values, "
            "such as 0,1,2. To search it, take it out of sweep.over."
        )
    return [f"{override.get_key_element()}={value}" for value in override.sweep_iterator(transformer=Transformer.str)]


def _dimension(override: Override) -> dict[str, Any]:
    """The range or the choices of one searched key, as sweep.json stores them."""
    value = override.value()
    if isinstance(value, IntervalSweep):
        is_log = "log" in value.tags
        assert value.start is not None and value.end is not None
        if value.start >= value.end or (is_log and value.start <= 0):
            raise ConfigError(f"{override.input_line}: give a rising interval, and one above 0 for tag(log, ...).")
        return {"low": value.start, "high": value.end, "log": is_log}
    choices = list(map(str, override.sweep_iterator(transformer=Transformer.str)))
    if choices and isinstance(value, RangeSweep) and type(value.start) is type(value.step) is int and value.step > 0:
        return {"low": int(choices[0]), "high": int(choices[-1]), "step": value.step, "log": "log" in value.tags}
    return {"choices": choices}

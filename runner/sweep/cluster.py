"""One job, as another launcher such as submitit's calls it on a cluster's node."""

import math
import os
import signal
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from runner.config.compose import make_spec
from runner.config.secrets import concealed
from runner.config.tree import escaped, flatten
from runner.sweep.directory import SweepDir, continued, objective, status_of


def cluster_job(config: DictConfig) -> float:
    """Run or continue the job in Hydra's output directory, and return its final `monitor.metric`."""
    from runner.launch.start import start

    hydra = HydraConfig.instance().cfg
    assert hydra is not None
    composed = OmegaConf.merge(_as_planned(config, Path(HydraConfig.get().runtime.output_dir)), hydra)
    assert isinstance(composed, DictConfig)
    job = replace(make_spec(composed, composed.hydra.runtime.output_dir), in_sweep=True)
    if status_of(job) != "finished":
        # Submitit requeues and exits on SIGUSR2. Save first, then let it.
        requeue, asked = signal.getsignal(signal.SIGUSR2), []

        def save_first(number: int, _: Any) -> None:
            asked.append(number)
            os.kill(os.getpid(), signal.SIGUSR1)

        usr1 = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.signal(signal.SIGUSR2, save_first if callable(requeue) else requeue)
        try:
            start(continued(job))
        finally:
            signal.signal(signal.SIGUSR2, requeue)
            signal.signal(signal.SIGUSR1, usr1)
        if asked and callable(requeue) and status_of(job) == "interrupted":
            requeue(signal.SIGUSR2, None)
    return math.nan if (value := objective(job)) is None else value


def _as_planned(config: DictConfig, directory: Path) -> Any:
    """The node has composed `config` from conf/ as it is now. Only what resolvers give is the node's to say."""
    written, directory = OmegaConf.to_container(config), Path(os.path.abspath(directory))
    sweep = next(filter(SweepDir.exists, map(SweepDir, directory.parents)), None)
    names = sweep.read()["jobs"] if sweep else []
    if not sweep or (name := os.path.relpath(directory, sweep.path)) not in names:
        return written
    plan = sweep.plan(names.index(name))
    leaves = flatten(written, lists=True)
    resolvers = {key: text for key, text in leaves.items() if isinstance(text, str) and "${" in text and ":" in text}
    return concealed(escaped(plan["config"]), plan.get("secrets", {}) | plan["links"] | resolvers)

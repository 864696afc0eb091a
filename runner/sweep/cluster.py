"""One job, as another launcher such as submitit's calls it on a cluster's node."""

import math
import os
import re
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from runner.config.compose import make_spec
from runner.config.paths import enclosing_sweep
from runner.config.secrets import concealed
from runner.config.spec import RunSpec
from runner.config.tree import escaped, flatten
from runner.launch.signals import StopSignals
from runner.sweep.directory import SweepDir, continued, objective, status_of
from runner.system.processes import start_resource_tracker


def cluster_job(config: DictConfig) -> float:
    """Run or continue the job in Hydra's output directory, and return its final `monitor.metric`."""
    from runner.launch.start import start

    hydra = HydraConfig.instance().cfg
    assert hydra is not None
    composed = OmegaConf.merge(_as_planned(config, Path(HydraConfig.get().runtime.output_dir)), hydra)
    assert isinstance(composed, DictConfig)
    job = replace(make_spec(composed, composed.hydra.runtime.output_dir), in_sweep=True)
    if status_of(job) != "finished":
        (_under_submitit if "SUBMITIT_EXECUTOR" in os.environ else start)(continued(job))
    return math.nan if (value := objective(job)) is None else value


def _under_submitit(job: RunSpec) -> int:
    """Run the job. After a signal, save and exit: submitit would take a return or an exception for a final result."""
    from submitit import JobEnvironment

    import runner.launch.torchrun  # noqa: F401  During an import there is nothing to save, so submitit may requeue.
    from runner.launch.start import start

    notice = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
    requeue = signal.getsignal(notice)
    start_resource_tracker()
    with StopSignals() as stop:
        code = start(job)
    if code <= 128:
        return code
    with suppress(subprocess.CalledProcessError):  # scontrol has said why. It refuses a job that is requeued already.
        if callable(requeue) and notice in (*stop.arrived, code - 128):
            requeue(notice, None)
        elif (here := JobEnvironment()).cluster == "slurm" and _in_grace_time(here.job_id):
            subprocess.run(["scontrol", "requeue", here.job_id], check=True)
    raise SystemExit(code)


def _in_grace_time(job: str) -> bool:
    """Whether SLURM is preempting the job with a grace time. It does not requeue a job that exits during that.

    The signal cannot tell: `scancel` sends the same SIGTERM, and a cancelled job must not be requeued.
    """
    shown = subprocess.check_output(["scontrol", "show", "job", job], text=True, errors="replace")
    return "JobState=RUNNING" in shown and bool(re.search(r"PreemptTime=\d", shown))


@contextmanager
def awaiting_all_jobs() -> Iterator[None]:
    """Make Hydra's submitit launcher wait for all jobs. By itself it raises at the first that left no result."""
    import submitit

    class Patient(submitit.AutoExecutor):
        def map_array(self, *arguments: Any) -> list[submitit.Job[Any]]:
            jobs = super().map_array(*arguments)
            for job in jobs:
                job.wait()
            return jobs

    original = submitit.AutoExecutor
    vars(submitit)["AutoExecutor"] = Patient  # The launcher looks it up there, and takes no executor of ours.
    try:
        yield
    finally:
        vars(submitit)["AutoExecutor"] = original


def _as_planned(config: DictConfig, directory: Path) -> Any:
    """The job's config as the sweep stored it, since conf/ may have changed. Only resolvers are evaluated here."""
    written, directory = OmegaConf.to_container(config), Path(os.path.abspath(directory))
    sweep = SweepDir(root) if (root := enclosing_sweep(directory)) else None
    names = sweep.read()["jobs"] if sweep else []
    if not sweep or (name := os.path.relpath(directory, sweep.path)) not in names:
        return written
    plan = sweep.plan(names.index(name))
    leaves = flatten(written, lists=True)
    resolvers = {key: text for key, text in leaves.items() if isinstance(text, str) and "${" in text and ":" in text}
    return concealed(escaped(plan["config"]), plan.get("secrets", {}) | plan["links"] | resolvers)

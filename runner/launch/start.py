"""Running a spec: in this process, as a rank of an outside torchrun, or on ranks of our own."""

import os

from runner.config.spec import RunSpec
from runner.config.tree import override_key
from runner.errors import ConfigError
from runner.launch.outcome import Outcome
from runner.launch.outside import check_outside_range
from runner.launch.rank import run_rank
from runner.parallel.hardware import check_ranks, device_type, ranks_per_node
from runner.system.devices import backend
from runner.system.processes import die_with_parent, under_torchrun


def start(spec: RunSpec, supervised: bool = False) -> int:
    """Run to the end and return the exit code. `supervised`: a parent passes the stop signals on."""
    return launch(spec, supervised).code


def launch(spec: RunSpec, supervised: bool = False, guest: bool = False) -> Outcome:
    """`guest`: this process is a user's script or notebook, which no rank may be forked or spawned from."""
    settings = spec.settings
    if under_torchrun():
        die_with_parent(os.getppid())
        local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        typed = map(override_key, spec.resume_overrides if spec.resume else spec.overrides)
        if "launcher.nproc" in typed and settings.launcher.nproc not in ("auto", local):
            raise ConfigError(f"launcher.nproc: torchrun has started {local} ranks here. Leave the key out.")
        check_outside_range(settings, local)
        return run_rank(spec, supervised=True, guest=guest)
    nproc = ranks_per_node(settings)
    ranks = spec.ranks or (1 if spec.from_python else None)
    if ranks and settings.launcher.nproc == "auto" and settings.launcher.max_nodes == 1:
        # The same rank count gives the same bits, so keep it where this machine can.
        nproc = ranks if device_type(settings) == "cpu" else min(ranks, nproc)
    check_ranks(settings, nproc, nproc * settings.launcher.max_nodes)
    if nproc * settings.launcher.max_nodes == 1 and not settings.launcher.max_restarts:
        return run_rank(spec, supervised, guest)
    if guest:
        from runner.launch.fresh import launch_afresh

        return launch_afresh(spec)
    backend(device_type(settings)).check(nproc)
    if settings.launcher.elastic:
        from runner.launch.elastic import launch_elastic

        return launch_elastic(spec, nproc, supervised)
    from runner.launch.torchrun import launch_ranks

    return launch_ranks(spec, nproc, supervised)

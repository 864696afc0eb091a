"""Running a spec: in this process, as a rank of an outside torchrun, or on ranks of our own."""

import os

from runner.config.spec import RunSpec
from runner.config.tree import override_key
from runner.errors import ConfigError
from runner.launch.hardware import check_ranks, device_type, ranks_per_node
from runner.launch.rank import run_rank
from runner.processes import die_with_parent, under_torchrun


def start(spec: RunSpec, supervised: bool = False) -> int:
    """Run to the end and return the exit code. `supervised`: a parent passes the stop signals on."""
    settings = spec.settings
    if under_torchrun():
        die_with_parent(os.getppid())
        local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        typed = map(override_key, spec.resume_overrides if spec.resume else spec.overrides)
        if "launcher.nproc" in typed and settings.launcher.nproc not in ("auto", local):
            raise ConfigError(f"launcher.nproc: torchrun has started {local} ranks here. Leave the key out.")
        return run_rank(spec, supervised=True).code
    nproc = ranks_per_node(settings)
    if spec.ranks and settings.launcher.nproc == "auto" and settings.launcher.nnodes == 1:
        # The same rank count gives the same bits, so keep it where this machine can.
        nproc = spec.ranks if device_type(settings) == "cpu" else min(spec.ranks, nproc)
    check_ranks(settings, nproc, nproc * settings.launcher.nnodes)
    if nproc * settings.launcher.nnodes == 1 and not settings.launcher.max_restarts:
        return run_rank(spec, supervised).code
    from runner.launch.torchrun import run_ranks

    return run_ranks(spec, nproc, supervised)

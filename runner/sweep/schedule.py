"""Running a sweep's unfinished jobs on this machine: all to their ends, by halving, or with shared steps."""

from collections.abc import Callable, Iterable

from runner.config.settings import SweepSettings
from runner.config.spec import RunSpec
from runner.errors import require
from runner.sweep.directory import SweepDir, status_of
from runner.sweep.halving import Halving
from runner.sweep.pool import run_jobs
from runner.sweep.sharing import Sharing


def finish(sweep: SweepDir, settings: SweepSettings) -> None:
    """A new sweep and a resumed one alike."""

    def run(jobs: Iterable[RunSpec], like: list[RunSpec], on_end: Callable[[RunSpec], None] = lambda job: None) -> None:
        run_jobs(sweep.path, jobs, like, settings, on_end)

    record = sweep.read()
    if "search" in record:
        require("optuna", "optuna")
        from runner.sweep.search import Search

        search = Search(sweep)
        search.run(run)
        if not search.was_pruned or not search.is_complete():
            return
    jobs = sweep.jobs()
    if settings.prune:
        Halving(sweep, settings, lambda some: run(some, jobs)).run()
    elif settings.share and "tree" in record:
        sharing = Sharing(jobs, record["tree"])
        run(sharing, jobs, sharing.ended)
    else:
        over = ("finished", "unreadable", *(("failed", "diverged") if "search" in record else ()))
        if unfinished := [job for job in jobs if status_of(job) not in over]:
            run(unfinished, jobs)

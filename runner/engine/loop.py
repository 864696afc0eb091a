"""The training loop. The step number is its only clock."""

from runner.engine import trainer as parts
from runner.engine.after_update import AfterUpdate
from runner.engine.stopping import Requests, Stop
from runner.stats.reporter import Reporter


def train(trainer: parts.Trainer, reporter: Reporter, requests: Requests) -> Stop:
    """Train until the run is finished or something stops it. Every rank calls this."""
    run, schedule, train_step, stats = trainer.run, trainer.schedule, trainer.train_step, trainer.stats
    batches = trainer.loader.batches(run.step, run.engine_clock.total_steps)
    after_update = AfterUpdate(trainer, reporter, requests)

    stop = after_update.start()
    while stop is None:
        step = run.step
        if schedule.apply(step):  # Sets the learning rates, and tells whether other parameters are now frozen.
            train_step.rewire()
        measured = train_step(step, stats.fetch(batches))  # forward, backward and the update
        stats.add(step, measured, train_step.clipped_norm)  # They stay on the device until a log line is due.
        if not measured:
            after_update.report_skipped(step)
        elif trainer.ema:
            trainer.ema.update()
        run.step = step + 1
        stop = after_update(step)  # callbacks, the log line, validation and the checkpoint

    after_update.end(stop)
    return stop

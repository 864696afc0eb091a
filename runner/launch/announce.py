"""The lines that the log shows when a run starts or resumes."""

import logging
from collections import deque
from collections.abc import Sized
from pathlib import Path

from runner.assembly.data.class_counts import class_counts
from runner.assembly.experiment import Experiment
from runner.config.python_objects import argument_for
from runner.config.secrets import masked_words
from runner.config.spec import RunSpec
from runner.config.tree import override_key, select
from runner.engine.debug.modes import SMOKE_STEPS
from runner.engine.trainer import Trainer
from runner.errors import ConfigError
from runner.launch.ownership import versions
from runner.optim.schedule import rate_at
from runner.store.exports import described, exports_of
from runner.store.provenance.copies import code_notice, last_code
from runner.store.record import RunRecord
from runner.store.run_dir import RunDir, resume_command
from runner.system.devices import backend
from runner.system.terminal import printable

log = logging.getLogger(__name__)
_CLASSES_NAMED = 20
_DEBUG = {
    "smoke": f"the run ends after {SMOKE_STEPS} steps, and its metrics mean nothing.",
    "overfit": "every step trains on the first batch, so the loss should fall towards its minimum.",
    "anomaly": "every layer's output and gradient is checked for NaN, which is slow.",
}


def announce_start(spec: RunSpec, before: RunRecord, now: RunRecord, experiment: Experiment, trainer: Trainer) -> None:
    log.info(f"Run directory: {trainer.run.directory}")
    loader = fitting.loader.loader if (fitting := trainer.train_step.passes.fitting) else trainer.loader
    first = (now["resumes"][-1] if now["resumes"] else now["provenance"])["devices"][0]
    log.info(
        f"{now['total_steps']} steps, {now['steps_per_epoch']} an epoch; {now['world_size']} x {first}, "
        f"{now['threads']} threads each; {type(loader).__name__} loader"
    )
    if counts := class_counts(experiment):
        for line in counts.lines(_CLASSES_NAMED):
            log.info(printable(line))
    if mode := spec.settings.debug.mode:
        log.info(f"debug={mode}: {_DEBUG[mode]}")
    sets = list(experiment.val_sets.values()) or [experiment.val]
    sized = all(isinstance(dataset, Sized) for dataset in sets)  # A stream logs its own line.
    if trainer.validator and sized and trainer.validator.samples < (total := sum(map(len, sets))):
        log.info(
            f"trainer.val_batches: validation scores the first {trainer.validator.samples} "
            f"of its {total} samples{', counted over its sets' if len(sets) > 1 else ''}."
        )
    for key in [key for key in spec.typed_secrets() if key not in spec.links]:
        log.warning(
            f"{key} looks like a secret and is written as plain text, so run.json and the checkpoints hold it. Put it "
            f"in an environment variable: '{key}=${{oc.env:NAME}}'."
        )
    device = trainer.run.group.device
    if spec.settings.trainer.precision == "tf32" and not backend(device.type).has_tf32(device):
        log.info(f"trainer.precision=tf32: {device.type} is not known to have TF32 here, and without it this is fp32.")
    if (stop_at := spec.settings.trainer.stop_at) and stop_at >= now["total_steps"]:
        log.warning(f"trainer.stop_at={stop_at} will not stop the run, which ends after {now['total_steps']} steps.")
    if "total_steps" not in before and (parent := before.get("parent")):
        log.info(f"A repeat of {parent['directory']}, with {' '.join(parent['overrides']) or 'no overrides'}.")
        _explain_code(spec, before, now)
    if "total_steps" in before:
        _explain_resume(spec, before, now, trainer)
        if now["step"] and device.type != "cpu" and not spec.settings.trainer.deterministic:
            log.info(
                "On a GPU, a resume gives exactly the weights of an uninterrupted run only if both have "
                "trainer.deterministic=true. The samples and the schedule are the same without it."
            )


def how_to_resume(spec: RunSpec, directory: Path) -> str:
    if not spec.from_python:
        return resume_command(directory)
    objects = "".join(f", {name}=..." for name in dict.fromkeys(map(argument_for, spec.objects)))
    return f"runner.resume({str(directory)!r}{objects})"


def _learning_rate_change(trainer: Trainer, step: int, total: int) -> str:
    if not 0 < step < total:
        return ""
    rates = trainer.schedule.each[0]
    after = f"{rate_at(rates.policy, step) * rates.scale:.3g}"
    logged = deque((row for row in RunDir(trainer.run.directory).rows() if "lr" in row), maxlen=1)
    if not logged:
        return f" The learning rate continues at {after}."
    return f" The learning rate was {logged[0]['lr']:.3g} at iter {logged[0]['iter']}, and continues at {after}."


def _explain_code(spec: RunSpec, before: RunRecord, now: RunRecord) -> None:
    code, earlier = last_code(now), last_code(before)
    notice = code_notice(before, spec.home, spec.code == "stored", spec.stored_choice)
    if notice and not spec.in_sweep:  # A sweep names the files itself.
        log.warning(notice)
    elif code and earlier and code["hash"] != earlier["hash"]:
        log.warning("Your code, or the code of an object given from Python, is not what the run last trained with.")


def _explain_resume(spec: RunSpec, before: RunRecord, now: RunRecord, trainer: Trainer) -> None:
    step, total = now["step"], now["total_steps"]
    log.info(f"Resuming after {step} steps." if step else "No step was saved: starting at step 0.")
    parent = None if before["resumes"] else before.get("parent")
    if parent and parent["step"] == step:
        log.info(f"A branch of {parent['directory']}, with {' '.join(parent['overrides']) or 'no overrides'}.")
    if (shared := before.get("shared")) and not before["resumes"]:
        log.info(f"sweep.share: those steps were trained once, in {shared['job']}.")
    if spec.resume_overrides:
        log.info(f"Overrides from here on: {' '.join(masked_words(spec.resume_overrides, spec.secret_values()))}")
    _explain_code(spec, before, now)
    if stale := [each for each in exports_of(RunDir(trainer.run.directory)) if step < total and each.step != total]:
        log.warning(
            f"The run trains on, and its exports keep their earlier weights: {described(stale)}. "
            "When it has finished, run `runner export` again."
        )
    if before["total_steps"] != total:
        log.warning(
            f"The length changes from {before['total_steps']} to {total} steps, and schedules follow the new length."
            + _learning_rate_change(trainer, step, total)
        )
    parents = parent["overrides"] if parent and parent["step"] == step else []
    recut = [
        key
        for key in ("trainer.slices", "trainer.parallel")
        if select(before["config"], key, None) != select(now["config"], key, None) or key in map(override_key, parents)
    ]
    for key in recut:
        log.warning(
            f"{key} changes: the samples stay the same, but rounding and random draws may differ from those of an "
            "uninterrupted run."
        )
    for name, was, is_now in (
        ("rank count", before["world_size"], now["world_size"]),
        ("thread count", before["threads"], now["threads"]),
        ("torch version", before["provenance"]["versions"]["torch"], versions()["torch"]),
    ):
        if was != is_now and name == "rank count" and spec.settings.trainer.slices and not recut:
            log.info(f"The rank count was {was} and is {is_now}, which changes nothing under trainer.slices.")
        elif was != is_now:
            log.warning(
                f"The {name} was {was} and is {is_now}: the samples stay the same, but the weights will not exactly "
                "equal those of an uninterrupted run."
            )


def announce_cleaned(run: RunDir, record: RunRecord, step: int) -> None:
    """A pruned run that was cleaned takes its steps from `step` again. A finished one would lose its weights."""
    if not run.cleaned.exists() or step >= record["step"]:
        return
    if run.weights.exists():
        raise ConfigError(
            f"{run.path} cannot be resumed.{run.cleaning_note()}\nTrain it again with `runner branch {run.path} "
            f"--step 0` and your overrides, or start a new run from its weights with init_from={run.path}"
        )
    log.warning(f"{run.path} was cleaned, so it trains again from step {step}.")

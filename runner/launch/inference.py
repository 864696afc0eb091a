"""A stored run's model, on one device of this process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runner.build.experiment import Subject
from runner.build.stored import restored, stored_spec
from runner.distributed import Group
from runner.launch.hardware import choose_threads, configured, device_type
from runner.run_dir import RunDir
from runner.stats.console import logging_to_console


@contextmanager
def loaded(directory: str, overrides: list[str], best: bool, with_val: bool) -> Iterator[tuple[Subject, Group]]:
    run = RunDir(directory)
    spec, record = stored_spec(run, overrides)
    kind = device_type(spec.settings)
    group = Group(device=torch.device(kind, 0) if kind == "cuda" else torch.device(kind))
    threads = choose_threads(spec.settings, group, record.get("threads"))
    with (
        logging_to_console(to_stderr=True),
        configured(threads, spec.settings.trainer.deterministic),
        restored(run, spec, record, best, with_val) as subject,
    ):
        yield subject, group

"""Named validation sets, and a sweep's parallel jobs, do not multiply the workers."""

import json
import multiprocessing
import os
from pathlib import Path

import pytest
import torch

from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.shared_workers import share_workers
from runner.loader.source import Source
from runner.system.processes import own_cores
from tests.support.parts import Blobs, Net
from tests.support.runs import PARTS, TINY, assert_same_run

BLOBS = [f"{{_target_:{PARTS}.Blobs,size:{size},seed:{size},noise:0.1}}" for size in (21, 30, 5)]
STREAMS = [f"{{_target_:{PARTS}.Stream,size:{size}}}" for size in (21, 30, 5)]


class Children:
    """Notes the child processes that are alive after each validation."""

    def after_validation(self, run):
        with Path(run.directory, "children").open("a") as file:
            print(sorted(child.pid for child in multiprocessing.active_children()), file=file)


class ShortOfMemory(Net):
    def forward(self, images):
        if not self.training and len(images) > 6:
            raise torch.OutOfMemoryError
        return super().forward(images)


class Share:
    def at_start(self, run):
        Path(run.directory, "share").write_text(os.environ["RUNNER_PARALLEL_JOBS"])


@pytest.mark.parametrize(
    ("sets", "kept"), [(BLOBS, 2), (STREAMS, 0), ([BLOBS[0], STREAMS[1], BLOBS[2]], 2)], ids=["maps", "streams", "both"]
)
def test_named_sets_keep_one_set_of_workers_and_score_as_without(train, sets, kept):
    config = ["data.val=null", "+data.val={{a:{},b:{},c:{}}}".format(*sets)]
    others = {child.pid for child in multiprocessing.active_children()}
    run = train(*config, "loader.num_workers=2", f"callbacks.children={{_target_:{__name__}.Children}}")
    alive = [set(json.loads(line)) - others for line in (run / "children").read_text().splitlines()]
    assert len(alive) == 3 and alive[0] == alive[1] == alive[2] and len(alive[0]) == 2 + kept
    assert {child.pid for child in multiprocessing.active_children()} <= others
    assert_same_run(run, train(*config, "loader.num_workers=0"))


def test_sets_whose_batch_is_halved_share_workers_again(train):
    config = ["data.val=null", "+data.val={{a:{},b:{},c:{}}}".format(*BLOBS), "trainer.accumulate=auto"]
    config += [f"model._target_={__name__}.ShortOfMemory"]
    others = {child.pid for child in multiprocessing.active_children()}
    run = train(*config, "loader.num_workers=1", f"callbacks.children={{_target_:{__name__}.Children}}")
    assert "Out of memory" in train.result.out
    alive = [set(json.loads(line)) - others for line in (run / "children").read_text().splitlines()]
    assert len(alive[0]) <= 2 and alive[1] == alive[2] and len(alive[1]) == 2
    assert_same_run(run, train(*config, "loader.num_workers=0"))


def test_shared_workers_give_each_loader_its_own_batches_in_any_order():
    sources = [Source(Blobs(size, size), Order(size, 4, shuffle=False), repeats=True) for size in (9, 5)]
    loaders = [MultiEpoch(source, torch.device("cpu"), 1) for source in sources]
    share_workers(loaders)
    try:
        for index, start, stop in ((0, 0, 3), (1, 0, 2), (0, 3, 4), (1, 2, 4), (1, 2, 4)):
            for step, batch in enumerate(loaders[index].batches(start, stop), start):
                assert torch.equal(batch.parts[0][0][0], sources[index][step].parts[0][0][0])
    finally:
        loaders[0].close()


@pytest.mark.parametrize(("ranks", "jobs", "share"), [(1, 1, 32), (2, 4, 4), (8, 8, 1)])
def test_ranks_and_jobs_divide_the_cores(monkeypatch, ranks, jobs, share):
    monkeypatch.setattr("runner.system.processes.cores", lambda: 32)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setenv("RUNNER_PARALLEL_JOBS", str(jobs))
    assert own_cores() == share


def test_a_sweep_tells_its_jobs_how_many_run_at_once(spawn):
    sweep = ["-m", *TINY, "seed=0,1", "sweep.parallel=2", "trainer.max_steps=1", "hydra.sweep.dir=sweep"]
    spawn(*sweep, f"callbacks.share={{_target_:{__name__}.Share}}").wait(0)
    assert [Path(f"sweep/{job}/share").read_text() for job in (0, 1)] == ["2", "2"]

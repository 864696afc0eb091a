import json
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from tests.support.parts import Net
from tests.support.plain import PLAIN, plain_loop
from tests.support.processes import alive, pids_of
from tests.support.runs import PARTS, TINY, assert_close, assert_same_run, callback, record, rows, weights

THAW = ["freezer=dynamic", "+freezer.rules={a:{regex:backbone},b:{regex:backbone,frozen:false,step:7}}"]


@pytest.fixture
def ranks(spawn):
    def run(count, *overrides, code=0, name=None):
        directory = Path(name or f"on{count}")
        run.command = spawn(*TINY, *overrides, f"launcher.nproc={count}", f"hydra.run.dir={directory}")
        run.command.wait(code)
        return directory

    return run


@pytest.mark.parametrize(("count", "accumulate"), [(2, 1), (3, 2)])
def test_ranks_give_the_weights_and_losses_of_a_plain_loop(ranks, count, accumulate):
    run = ranks(count, *PLAIN, f"trainer.accumulate={accumulate}", "log.period=1", "log.window=1")
    model, losses = plain_loop()
    assert_close(weights(run), model.state_dict())
    assert [row["loss"] for row in rows(run, "loss")] == pytest.approx(losses, abs=1e-5)
    assert [path.name for path in Path().iterdir()] == [run.name]
    assert (run / "train.log").read_text() == ranks.command.output


def test_a_tasks_own_count_is_summed_over_ranks(ranks):
    run = ranks(3, *PLAIN, "~task", f"+task._target_={PARTS}.only_nonzero")
    model, _ = plain_loop(loss_of=lambda logits, labels: F.cross_entropy(logits, labels, ignore_index=0))
    assert_close(weights(run), model.state_dict())


def test_ranks_stay_together_after_an_unfreeze_when_the_task_calls_submodules(ranks, train):
    config = [*THAW, "~task", f"+task._target_={PARTS}.two_losses"]
    assert_close(weights(ranks(2, *config)), weights(train(*config)))


def test_frozen_batch_norm_keeps_its_statistics_on_two_ranks(ranks):
    final = weights(ranks(2, "+model.batch_norm=true", *THAW, "freezer.rules.b.regex=backbone.1"))
    initial = Net(batch_norm=True).backbone[2].state_dict()
    assert_close({name: final[f"backbone.2.{name}"] for name in initial}, initial, 0)


@pytest.mark.parametrize("samples", [101, 2])
def test_validation_counts_each_sample_once(ranks, train, samples):
    fixed = ["optimizer.lr=0", "trainer.max_steps=1", f"data.val_size={samples}"]
    expected = record(train(*fixed))["metrics"]
    for count in (2, 3):
        found = record(ranks(count, *fixed))["metrics"]
        assert found["val/accuracy"] == pytest.approx(expected["val/accuracy"], abs=1e-12)
        assert found["val/loss"] == pytest.approx(expected["val/loss"], abs=1e-7)


def test_gradients_are_synchronised_once_a_step(ranks):
    run = ranks(2, "trainer.accumulate=3", "trainer.profile=true", "trainer.max_steps=4", "data.val=null")
    # One for the gradients of each step, and one for the pass that settles DDP.
    events = json.loads((run / "profile/rank0.trace.json").read_text())["traceEvents"]
    assert [event["args"]["Input type"] for event in events if event["name"] == "gloo:all_reduce"].count(
        ["float"]
    ) == 4 + 1


def test_unused_parameters_work_by_the_key_that_the_error_names(ranks, train):
    ranks(2, "+model.unused=true", code=1, name="refused")
    assert "trainer.find_unused_parameters=true" in ranks.command.output and "spare.weight" in ranks.command.output
    run = ranks(2, "+model.unused=true", "trainer.find_unused_parameters=true")
    assert_close(weights(run), weights(train("+model.unused=true")))


def test_fsdp_gives_the_weights_of_ddp_and_resumes_under_either(ranks, spawn):
    config = [*THAW, "optimizer=adamw", "ema.decay=0.5", "trainer.clip_grad_norm=0.5", "trainer.accumulate=2"]
    whole = ranks(2, *config, "trainer.parallel=fsdp", name="fsdp")
    ddp = ranks(2, *config)
    assert_close(weights(whole), weights(ddp))
    assert record(whole)["metrics"] == pytest.approx(record(ddp)["metrics"], abs=1e-5)
    for parallel in ("fsdp", "ddp"):
        run = ranks(2, *config, "trainer.parallel=fsdp", callback("Trip", at=8), code=143, name=f"to_{parallel}")
        assert (
            type(torch.load(run / "checkpoints/model_iter_9.pt", weights_only=True)["model"]["head.bias"])
            is torch.Tensor
        )
        spawn("resume", run, f"trainer.parallel={parallel}").wait(0)
    assert_same_run("to_fsdp", whole)
    assert_close(weights("to_ddp"), weights(ddp))


@pytest.mark.parametrize("count", [1, 3])
def test_a_run_of_two_ranks_resumes_on_another_number(ranks, spawn, train, count):
    config = ["data.noise=0.2", "data.augment.flip=true"]
    run = ranks(2, *config, callback("Trip", at=6), code=143)
    spawn("resume", run, f"launcher.nproc={count}").wait(0)
    assert record(run)["world_size"] == count
    assert_close(weights(run), weights(train(*config)))


def test_data_is_prepared_by_one_rank_before_the_others_read_it(ranks):
    Path("slow.py").write_text(
        "import os, time\nfrom tests.support.parts import Blobs\n"
        "def data(**options):\n"
        "    if not os.path.exists('ready'):\n"
        "        print('preparing', flush=True); time.sleep(0.5); open('ready', 'w').close()\n"
        "    return Blobs(**options)\n"
    )
    ranks(3, "data.train._target_=slow.data", "trainer.max_steps=1")
    assert ranks.command.output.count("preparing") == 1


def test_bad_config_on_several_ranks_is_said_once(ranks):
    run = ranks(2, "monitor.metric=val/acuracy", "launcher.max_restarts=2", code=2)
    assert (
        ranks.command.output.count("val/acuracy") == 1 and "Traceback" not in ranks.command.output and not run.exists()
    )


def test_two_runs_listen_on_loopback_only_and_do_not_collide(spawn):
    slow = [*TINY, "launcher.nproc=2", "trainer.epochs=999", callback("Census"), callback("Pace", seconds=0.05)]
    commands = {name: spawn(*slow, f"hydra.run.dir={name}") for name in "ab"}
    for name, command in commands.items():
        command.until(lambda name=name: len(pids_of(name)) == 2)
    for name, command in commands.items():
        sockets = [
            s for process in command.family() for s in process.net_connections() if s.status == psutil.CONN_LISTEN
        ]
        assert sockets and {s.laddr.ip for s in sockets} <= {"127.0.0.1", "::1"} and len(alive(pids_of(name))) == 2


def test_more_ranks_than_gpus_is_refused_with_the_numbers(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert "4 ranks need 4 GPUs, and this machine shows 2" in cli("launcher.nproc=4", code=2).err


def test_fsdp_resumes_exactly_where_batch_norm_uses_its_running_statistics(spawn):
    """The last batch of an epoch leaves each rank one sample."""
    config = [*TINY, "+model.batch_norm=true", "launcher.nproc=2", "trainer.parallel=fsdp"]
    spawn(*config, "hydra.run.dir=whole").wait(0)
    spawn(*config, callback("Trip", at=7), "hydra.run.dir=run").wait(143)
    spawn("resume", "run").wait(0)
    assert_same_run("run", "whole")


@pytest.mark.parametrize("embedded", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_model_with_a_sparse_layer_resumes_exactly_on_three_ranks(spawn, embedded):
    config = [*TINY, f"model._target_={PARTS}.WithSparse"]
    config += [f"+model.embedded={embedded}", "optimizer.weight_decay=0", "optimizer.momentum=0", "launcher.nproc=3"]
    spawn(*config, "hydra.run.dir=whole").wait(0)
    spawn(*config, callback("Trip", at=6), "hydra.run.dir=run").wait(143)
    spawn("resume", "run").wait(0)
    assert_same_run("run", "whole")


def test_a_users_error_that_sounds_like_a_lost_rank_is_reported_as_their_own(ranks):
    message = "Connection reset by peer, Broken pipe, NCCL, /data/igloo/transport/a.cc"
    run = ranks(2, f"callbacks.a={{_target_:tests.support.troubles.Raising,message:'{message}'}}", code=1)
    error = record(run)["error"]
    assert error.startswith("rank 1: Traceback") and message in error and "lost contact" not in error


def test_the_loss_of_a_rank_is_recognised_in_what_gloo_raises():
    from concurrent.futures import ThreadPoolExecutor

    from runner.launch.rank import _lost_peer

    def join(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return dist.ProcessGroupGloo(store, rank, 2, options)

    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(join, range(2)))
    del groups[1]
    with pytest.raises(RuntimeError) as caught:
        groups[0].allreduce([torch.ones(1)]).wait()
    assert _lost_peer(caught.value)

from pathlib import Path

import pytest
import torch

from runner.data.image_folder import ImageFolder
from runner.data.preprocessing import Preprocessing
from runner.loader.augment import Augment
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.source import Source
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import EVERYTHING, TINY, assert_close, assert_same_run, callback, record, rows, weights
from tests.support.samples import write_folder

pytestmark = pytest.mark.gpu
CUDA = ["trainer.device=cuda", "launcher.nproc=1"]


@pytest.mark.parametrize("extra", ["loader.num_workers=0", "loader.num_workers=2", "trainer.compile=true"])
def test_weights_are_those_of_a_plain_cpu_loop(train, extra):
    run = train(*CUDA, *PLAIN, extra)
    assert_close(weights(run), plain_loop()[0].state_dict(), 1e-4)
    assert record(run)["provenance"]["devices"][0].startswith("cuda:0")
    assert 0 < rows(run, "mem")[-1]["mem"] <= torch.cuda.max_memory_allocated() / 2**20


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resume_is_exact(train, cli, precision):
    config = [*CUDA, *EVERYTHING, "trainer.deterministic=true", f"trainer.precision={precision}"]
    run = train(*config, callback("Trip", at=8), code=143)
    cli("resume", run)
    assert_same_run(run, train(*config))


def test_arrays_on_the_device_give_the_batches_of_pinned_workers(train):
    config = [
        *CUDA,
        "data=digits",
        "model=cnn",
        "data.augment.shift=1",
        "trainer.deterministic=true",
        "trainer.max_steps=9",
    ]
    assert_same_run(train(*config, "loader=in_memory"), train(*config, "loader.num_workers=2"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("extra", ["trainer.parallel=ddp", "trainer.parallel=fsdp", "trainer.sync_batch_norm=true"])
def test_nccl_gives_the_weights_of_a_plain_loop(spawn, extra):
    norm = "batch_norm" in extra
    spawn(*TINY, *CUDA, *PLAIN, extra, f"+model.batch_norm={norm}", "launcher.nproc=2", "hydra.run.dir=run").wait(0)
    assert_close(weights("run"), plain_loop(batch_norm=norm)[0].state_dict(), 1e-3)


def test_compiled_passes_accumulate_and_the_log_has_the_throughput(train):
    run = train(*CUDA, *PLAIN, "trainer.compile=true", "trainer.accumulate=3", "trainer.clip_grad_norm=0.5")
    assert "as one graph" in train.result.out and rows(run, "samples_per_s")
    assert_close(weights(run), plain_loop(clip=0.5)[0].state_dict(), 1e-4)


@pytest.mark.parametrize("augment", [Augment(True), Augment(True, 2)])
def test_images_that_are_finished_on_the_device_have_the_hosts_bits(augment):
    write_folder(Path("photos"))
    data = ImageFolder("photos", "all", size=8)
    data.use_preprocessing(Preprocessing(8, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.7)))
    source = Source(data, Order(len(data), 8), augment=augment)
    (batch,) = MultiEpoch(source, torch.device("cuda", 0), 0).batches(0, 1)
    assert torch.equal(batch.parts[0][0][0].cpu(), source[0].parts[0][0][0])

"""Training on one device, against a plain loop on the CPU."""

from pathlib import Path

import pytest
import torch

from runner.data.images.folder import ImageFolder
from runner.data.images.preprocessing import Preprocessing
from runner.loader.augment import Augment
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.source import Source
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import EVERYTHING, assert_close, assert_same_run, callback, record, rows, weights
from tests.support.samples import write_folder


@pytest.fixture
def on_device(device):
    return [f"trainer.device={device}", "launcher.nproc=1"]


@pytest.mark.parametrize("extra", ["loader.num_workers=0", "loader.num_workers=2", "trainer.compile=true"])
def test_weights_are_those_of_a_plain_cpu_loop(train, device, on_device, extra):
    run = train(*on_device, *PLAIN, extra)
    assert_close(weights(run), plain_loop()[0].state_dict(), 1e-4)
    assert record(run)["provenance"]["devices"][0].startswith(f"{device}:0")


@pytest.mark.hardware("the stand-in has no memory figures")
def test_the_log_has_the_devices_peak_memory(train, on_device):
    assert 0 < rows(train(*on_device), "mem")[-1]["mem"] <= torch.accelerator.max_memory_allocated() / 2**20


@pytest.mark.parametrize(
    "extra", ["checkpoint.sharded=true", *(f"trainer.precision={p}" for p in ("fp32", "bf16", "fp16"))]
)
def test_resume_is_exact(train, cli, on_device, extra):
    config = [*on_device, *EVERYTHING, "trainer.deterministic=true", extra]
    run = train(*config, callback("Trip", at=8), code=143)
    cli("resume", run)
    assert_same_run(run, train(*config))


def test_arrays_on_the_device_give_the_batches_of_workers(train, on_device):
    config = [
        *on_device,
        "data=digits",
        "model=cnn",
        "data.augment.shift=1",
        "trainer.deterministic=true",
        "trainer.max_steps=9",
    ]
    assert_same_run(train(*config, "loader=in_memory"), train(*config, "loader.num_workers=2"))


def test_compiled_passes_accumulate_and_the_log_has_the_throughput(train, device, on_device, monkeypatch):
    if device == "fake":  # With a name whose peak is known, runner counts FLOPs on the device too.
        monkeypatch.setattr(torch.fake, "get_device_name", lambda _: "NVIDIA H100 PCIe", raising=False)
    run = train(*on_device, *PLAIN, "trainer.compile=true", "trainer.accumulate=3", "trainer.clip_grad_norm=0.5")
    assert "as one graph" in train.result.out and rows(run, "samples_per_s")
    assert "trial pass" not in train.result.out
    assert_close(weights(run), plain_loop(clip=0.5)[0].state_dict(), 1e-4)


@pytest.mark.parametrize("augment", [Augment(True), Augment(True, 2)])
def test_images_that_are_finished_on_the_device_have_the_hosts_bits(device, augment):
    write_folder(Path("photos"))
    data = ImageFolder("photos", "all", size=8)
    data.use_preprocessing(Preprocessing(8, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.7)))
    source = Source(data, Order(len(data), 8), augment=augment)
    (batch,) = MultiEpoch(source, torch.device(device, 0), 0).batches(0, 1)
    assert torch.equal(batch.parts[0][0][0].cpu(), source[0].parts[0][0][0])

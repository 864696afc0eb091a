"""Workers that are spawned, and a device without float64. `pytest --spawn` runs any other test with no fork."""

import pytest
import torch
from torch.utils.data import TensorDataset

from runner.errors import ConfigError
from runner.loader.in_memory import InMemory
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.source import Source
from runner.system.devices import CPU, to_device
from tests.support.parts import Blobs
from tests.support.runs import TINY, assert_close, weights


def test_a_spawned_worker_gives_the_same_batches(no_fork):
    source = Source(Blobs(12, noise=1.0), Order(12, 4))
    loader = MultiEpoch(source, CPU, 1)
    found = [batch.parts for batch in loader.batches(2, 7)]
    assert type(loader._workers._workers[0]).__name__ == "SpawnProcess"
    loader.close()
    torch.testing.assert_close(found, [source[step].parts for step in range(2, 7)], atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_what_cannot_reach_a_spawned_worker_is_explained(no_fork):
    loader = MultiEpoch(Source(Blobs(4), Order(4, 2), lambda items: items), CPU, 1)
    with pytest.raises(ConfigError, match=r"(?s)lambda.*num_workers=0"):
        next(loader.batches(0, 1))


def test_spawned_ranks_give_the_weights_of_one(no_fork, spawn, train):
    command = spawn(*TINY, "launcher.nproc=2", "hydra.run.dir=two")
    expected = weights(train())
    command.until(lambda: any("spawn_main" in " ".join(process.cmdline()) for process in command.family()[1:]))
    command.wait(0)
    assert_close(weights("two"), expected)


class Staying(torch.Tensor):
    """Stays on the CPU, and refuses what MPS does."""

    def to(self, target, **options):
        if isinstance(target, torch.dtype):
            return super().to(target)
        if target.type == "mps" and self.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return self


@pytest.mark.parametrize(("device", "dtype"), [("mps", torch.float32), ("cuda", torch.float64)])
def test_float64_is_rounded_for_mps_alone(device, dtype):
    tensors = [torch.ones(4, dtype=kind).as_subclass(Staying) for kind in (torch.float64, torch.int64)]
    held = InMemory(Source(TensorDataset(*tensors), Order(4, 2)), torch.device(device)).tensors
    for moved in (held, to_device({"x": tensors}, torch.device(device))["x"]):
        assert [tensor.dtype for tensor in moved] == [dtype, torch.int64]

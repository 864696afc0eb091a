import signal
import socket
from pathlib import Path

import pytest
from torch.distributed.elastic.rendezvous import RendezvousTimeoutError

from runner.launch import elastic_rendezvous, outside
from tests.launch.test_nodes import free_port
from tests.support.elastic import CONFIG, SLOW, assert_ends_like_one_rank, meeting, the_run, trains_on
from tests.support.runs import TINY


def test_a_node_leaves_and_the_other_ends_with_the_weights_of_one_rank(spawn, train):
    config = [*CONFIG, "trainer.epochs=10"]
    command = [*config, SLOW, *meeting("1:2")]
    first = spawn(*command)
    port = int(command[-1].rpartition(":")[2])
    first.until(lambda: is_open(port))
    second = spawn(*command)
    trains_on(2)
    second.signal(signal.SIGTERM)
    second.wait(143)
    assert_ends_like_one_rank(train, first, config=config)
    assert "Interrupted" not in first.output + second.output + (the_run() / "train.log").read_text()


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("nodes", ["4:1", "0:2", "1:", "1:2:3", "two"])
def test_a_bad_range_is_refused(cli, nodes):
    assert "such as 1:4" in cli(*TINY, *meeting(nodes), code=2).err


def test_the_top_of_the_range_must_fit_the_slices(cli):
    assert "5 ranks cannot share 4 slices" in cli(*CONFIG, *meeting("1:5"), code=2).err


@pytest.mark.parametrize("name", ["experiment/wide", "runner"])
@pytest.mark.parametrize(("written", "ranks"), [("1:5", 5), ('"1:5"', 5), ("65", 65)])
def test_a_range_in_a_file_is_not_a_number_in_base_60(cli, name, written, ranks):
    Path("conf/experiment").mkdir(parents=True)
    Path(f"conf/{name}.yaml").write_text(f"# @package _global_\nlauncher:\n  nnodes: {written}\n")
    chosen = [] if name == "runner" else ["--config-dir=conf", "experiment=wide"]
    assert (
        f": {ranks} ranks cannot share"
        in cli(*chosen, "trainer.slices=4", "trainer.device=cpu", meeting(1)[1], code=2).err
    )


def test_a_node_that_cannot_serve_the_store_waits_for_it_and_then_gives_up(monkeypatch):
    def elsewhere(host, port):
        raise OSError("Cannot assign requested address")

    monkeypatch.setattr(elastic_rendezvous, "_listen", elsewhere)
    with pytest.raises(RendezvousTimeoutError, match="Nothing answered"):
        elastic_rendezvous._reach("127.0.0.1", free_port(), 0.3)


@pytest.fixture
def outside_rank(monkeypatch):
    rank = {"RANK": 0, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "none"}
    for name, value in (rank | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("runner.launch.start.die_with_parent", lambda parent: None)


def test_an_outside_range_is_checked_too(cli, outside_rank, monkeypatch):
    monkeypatch.setenv("PET_NNODES", "1:5")
    assert outside._most_nodes() == 5
    assert "5 ranks cannot share 4 slices" in cli(*CONFIG, code=2).err

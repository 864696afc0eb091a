"""What goes wrong on machines with GPUs and networks, shown with stand-ins for CUDA."""

import os
from types import SimpleNamespace

import pytest
import torch

from runner.config.settings import LauncherSettings
from runner.launch import rendezvous, torchrun
from runner.sweep import slots
from runner.system import processes
from tests.launch.test_nodes import free_port
from tests.support.runs import TINY


@pytest.fixture(autouse=True)
def may_fork(monkeypatch):
    monkeypatch.setattr(processes, "_fork_is_safe", True)


@pytest.mark.parametrize(("gpus", "method"), [(0, "fork"), (1, "spawn")])
def test_ranks_are_forked_only_where_there_is_no_gpu(monkeypatch, gpus, method):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert torchrun.rank_start_method() == method


@pytest.mark.parametrize(("listed", "expected"), [("MIG-a,MIG-b", ["MIG-a", "MIG-b"]), ("3,4", ["3"])])
def test_a_sweep_finds_its_gpus_without_touching_cuda(monkeypatch, listed, expected):
    asked = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: asked.append(os.getpid()) or 1)
    assert slots._visible_gpus() == expected
    assert not asked


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_gpu_that_cuda_cannot_use_is_refused(cli, monkeypatch, nproc):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "init", init)
    shown = cli(*TINY, "trainer.device=auto", f"launcher.nproc={nproc}", code=2).err
    assert "too old" in shown and "trainer.device=cpu" in shown and "Traceback" not in shown


def test_ranks_that_cannot_connect_name_the_interface_variable(monkeypatch):
    rank = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in (rank | dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "absent0")).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(rendezvous.dist, "rendezvous", lambda *_, **__: iter([(torch.distributed.HashStore(), 0, 2)]))
    monkeypatch.setattr(rendezvous, "_attempt", lambda *_: "attempt")
    monkeypatch.setattr(rendezvous, "under_torchrun", lambda: True)
    monkeypatch.setattr(rendezvous, "check_ranks", lambda *_: None)
    monkeypatch.setattr(rendezvous, "_process", rendezvous._Process())
    settings = SimpleNamespace(trainer=SimpleNamespace(device="cpu"), launcher=LauncherSettings())
    with pytest.raises(rendezvous.NotConnected, match=r"(?s)absent0.*GLOO_SOCKET_IFNAME"), rendezvous.joined(settings):
        pass

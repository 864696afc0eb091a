import pytest

from runner.stats.throughput import peak_flops
from tests.support.runs import assert_same_run, rows

THAW = ["freezer=dynamic", "+freezer.rules={early:{regex:backbone},late:{regex:backbone,frozen:false,step:6}}"]


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_device_is_known_by_its_name(name, teraflops):
    assert peak_flops(name) == (teraflops and teraflops * 1e12)


def test_a_gpus_log_has_samples_a_second_and_the_share_of_its_peak(train, monkeypatch):
    config = [*THAW, "+model.dropout=0.2", "+model.batch_norm=true", "loader.drop_last=true", "log.period=4"]
    plain = train(*config)
    assert not rows(plain, "samples_per_s")
    monkeypatch.setattr("runner.assembly.trials.flops.gpu_name", lambda device: "Tesla T4")
    run = train(*config)
    assert_same_run(run, plain)
    first, head = 2 * 16 * 8, 2 * 8 * 3
    assert [row["iter"] for row in rows(run, "mfu")] == [0, 4, 8, 11]
    for row in rows(run, "mfu"):
        flops = first + 2 * head if row["iter"] < 6 else 2 * first + 3 * head
        assert row["samples_per_s"] == pytest.approx(12 / row["time"])
        assert row["mfu"] * 65e12 == pytest.approx(row["samples_per_s"] * flops)


def test_an_unknown_gpu_has_no_share_and_the_log_says_why(train, monkeypatch):
    monkeypatch.setattr("runner.assembly.trials.flops.gpu_name", lambda device: "New")
    run = train()
    assert (
        rows(run, "samples_per_s")
        and not rows(run, "mfu")
        and "the peak FLOP/s of New is not known" in train.result.out
    )

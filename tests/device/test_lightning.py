"""A LightningModule trains on the device as it does on the host, with its metrics and its state."""

import pytest

from tests.support.runs import assert_close, assert_same_run, callback, record, rows, weights

MODULES = "tests.support.lightning_modules"
BASE = ["~model", f"+model._target_={MODULES}.Classifier", f"data.module={{_target_:{MODULES}.Points}}"]
BASE += [
    "+model.schedule=plateau",
    "trainer.epochs=3",
    "trainer.threads=1",
    "trainer.deterministic=true",
    "logger=none",
]


def test_a_module_trains_and_resumes_on_the_device(device, train, cli):
    expected, found = (train(f"trainer.device={on}", base=BASE) for on in ("cpu", device))
    assert_close(weights(found), weights(expected), 1e-4)
    assert record(found)["metrics"] == pytest.approx(record(expected)["metrics"], abs=1e-4)
    assert rows(found, "train_acc") == rows(expected, "train_acc")
    stopped = train(f"trainer.device={device}", callback("Trip", at=7, action="raise"), base=BASE, code=1)
    cli("resume", stopped)
    assert_same_run(stopped, found)

from pathlib import Path

import pytest

from tests.support.runs import record


def test_a_users_option_keeps_its_name_when_runner_gains_one(train):
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/muon.yaml").write_text("_target_: torch.optim.Adagrad\nlr: 0.3\n")
    run = train("optimizer=muon", "--config-dir=conf", "trainer.max_steps=1", base=["logger=none"])
    config = record(run)["config"]
    assert (config["optimizer"]["_target_"], config["updates"]) == ("torch.optim.Adagrad", {})
    assert "ignored" not in train.result.err


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_with_a_bom_is_read_like_any_other(train, newline):
    Path("conf/experiment").mkdir(parents=True)
    text = "# @package _global_\ndefaults:\n  - override /optimizer: adam\ntrainer:\n  max_steps: 2\n"
    Path("conf/experiment/mine.yaml").write_text(text, encoding="utf-8-sig", newline=newline)
    Path("conf/runner.yaml").write_text("seed: 7\n", encoding="utf-8-sig", newline=newline)
    found = record(train("experiment=mine", base=["logger=none"]))
    assert (found["step"], found["config"]["seed"], found["config"]["optimizer"]["_target_"]) == (
        2,
        7,
        "torch.optim.Adam",
    )

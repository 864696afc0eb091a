from pathlib import Path

from tests.support.runs import record


def test_a_users_option_keeps_its_name_when_runner_gains_one(train):
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/muon.yaml").write_text("_target_: torch.optim.Adagrad\nlr: 0.3\n")
    run = train("optimizer=muon", "--config-dir=conf", "trainer.max_steps=1", base=["logger=none"])
    config = record(run)["config"]
    assert (config["optimizer"]["_target_"], config["updates"]) == ("torch.optim.Adagrad", {})
    assert "ignored" not in train.result.err

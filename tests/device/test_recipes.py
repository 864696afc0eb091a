import re

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from runner.config.compose import CONF
from runner.data.images.digits import Digits
from tests.device.cases import (
    RECIPES,
    assert_agree,
    check_against_the_cpu,
    check_kill_and_resume,
    check_no_waits,
    predicted,
    slow_but,
)
from tests.support.runs import assert_close, record, weights


def test_every_recipe_has_a_case():
    assert set(RECIPES) == {path.stem for path in CONF.glob("experiment/*.yaml")}


@pytest.mark.slow
def test_the_headline_command_reaches_97_percent_across_a_kill(train, cli, spawn, device):
    command = ["optimizer=sgd", "lr_policy=warmup_cosine", f"trainer.device={device}", "launcher.nproc=1"]
    run = check_kill_and_resume(command, 400, train, cli, spawn)
    found = record(run)
    assert found["provenance"]["devices"][0].startswith(device) and found["metrics"]["val/accuracy"] >= 0.97
    assert cli("eval", run).json()["val/accuracy"] == pytest.approx(found["metrics"]["val/accuracy"])
    image, label = Digits("train")[3]
    Image.fromarray((image[0] * 255).byte().numpy()).save("digit.png")
    (row,) = predicted(cli, run, "digit.png")
    assert int(row["class"]) == label
    assert_agree([row], predicted(cli, run, "digit.png", "trainer.device=cpu"), device)
    assert "outputs within 0 of" in cli("export", run).out
    assert_close(load_file(run / "export/model.safetensors"), weights(run), 0)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_scores_and_predicts_as_on_the_cpu_and_is_exported(train, cli, device, name):
    run = check_against_the_cpu(RECIPES[name](), train, cli, device)
    assert "model.safetensors: outputs within" in cli("export", run).out
    content = torch.load(next(run.glob("checkpoints/*_iter_*.pt")), weights_only=True)
    assert "attributes" not in record(run) and not {"attributes", "edits", "ranks"} & {*content, *content["state"]}
    assert not re.search("a resume would|data.live|two readings", (run / "train.log").read_text())


@pytest.mark.parametrize("name", slow_but(RECIPES, "fashion_mnist"))
def test_a_killed_recipe_resumes_to_the_same_bits(train, cli, spawn, device, name):
    case = RECIPES[name]()
    check_kill_and_resume([*case.on(device), *case.dropout], 3, train, cli, spawn)


@pytest.mark.parametrize(
    "name", slow_but([name for name in RECIPES if name != "bccd"], "fashion_mnist", "table", "lora")
)
def test_the_host_does_not_wait_between_a_recipes_log_lines(train, device, waits, name):
    case = RECIPES[name]()
    check_no_waits([*case.on(device), *case.dropout], train, waits)

import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import runner
from runner.models.cnn import CNN
from tests.support.hooks import Broken
from tests.support.parts import Blobs, Census, Net, Trip, blobs
from tests.support.runs import EVERYTHING, assert_close, assert_same_run, record, weights

SMALL = ["loader.batch_size=12", "trainer.epochs=3", "trainer.threads=1", "trainer.device=cpu", "logger=none"]
RICH = [override for override in EVERYTHING if not override.startswith(("+model.", "data.noise"))]


def objects(seed=3, noise=0.0, **options):
    torch.manual_seed(seed)
    return {"model": Net(**options), "train": Blobs(50, noise=noise), "val": Blobs(21, seed=1)}


def rich():
    return objects(noise=0.1, dropout=0.2, batch_norm=True)


def test_objects_give_the_weights_of_the_command_line(train):
    given = rich()
    result = runner.train("seed=3", *SMALL, *RICH, **given)
    assert_same_run(result.directory, train("seed=3", *EVERYTHING))
    assert result.model is given["model"] and not result.model.training and result.status == "finished"
    assert_close(given["model"].state_dict(), weights(result.directory), 0)
    assert result.metrics == result.evaluate() == result.evaluate(given["val"]) == record(result.directory)["metrics"]
    assert [row["iter"] for row in result.history() if "val/loss" in row] == [4, 9, 14]
    assert result.config["model"] == {"_given_": "tests.support.parts.Net"} and result.config["data"]["predict"] is None


@pytest.mark.parametrize(("name", "raised"), [("SIGINT", KeyboardInterrupt), ("SIGTERM", SystemExit)])
@pytest.mark.parametrize("same_objects", [True, False])
def test_a_stopped_run_is_saved_stops_the_script_and_resumes(train, name, raised, same_objects):
    given = rich()
    with pytest.raises(raised) as stop:
        runner.train("seed=3", *SMALL, *RICH, **given, callbacks=[Trip(4, name)], directory="run")
    assert getattr(stop.value, "code", 143) == 143 and runner.load("run").status == "interrupted"
    runner.resume("run", **(given if same_objects else rich()), callbacks=[Trip(4, name)])
    assert_same_run("run", train("seed=3", *EVERYTHING))


def test_a_run_that_fails_before_any_save_starts_again_from_its_first_weights(train):
    def task(model, batch, run):
        if run.step == 3 and not Path("fixed").exists():
            raise ZeroDivisionError("oh")
        return runner.Output({"loss": nn.functional.cross_entropy(model(batch[0]), batch[1])})

    given = objects(0) | {"task": task}
    with pytest.raises(runner.RunError, match="ZeroDivisionError: oh") as failure:
        runner.train(*SMALL, **given, directory="run")
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    Path("fixed").touch()
    assert_close(runner.resume("run", **given).model.state_dict(), weights(train()), 0)


def test_the_process_and_the_model_are_left_as_they_were():
    def process():
        root = logging.getLogger()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        state = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return os.getcwd(), root.handlers[:], root.level, handlers, torch.get_num_threads(), sys.path[:], state

    model = CNN([1, 4, 4], 3, channels=[2, 2], hidden=4)
    before, strides = process(), [p.stride() for p in model.parameters()]
    for _ in range(2):
        result = runner.train(*SMALL, "trainer.threads=2", "freezer=backbone", model=model, train=Blobs(50))
        result.evaluate(Blobs(5))
    assert process() == before and result.metrics == {}
    assert [p.stride() for p in model.parameters()] == strides and all(p.requires_grad for p in model.parameters())


def test_it_trains_from_another_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(runner.train(*SMALL, **objects())))
    thread.start()
    thread.join()
    assert results[0].status == "finished"


def test_a_result_keeps_to_its_own_weights_when_the_model_trains_on():
    given = objects()
    first = runner.train(*SMALL, "trainer.epochs=1", **given)
    second = runner.train(*SMALL, **given)
    assert first.evaluate() == first.metrics != second.metrics
    assert_close(given["model"].state_dict(), weights(second.directory), 0)


@pytest.mark.parametrize("best", [False, True])
def test_a_loaded_model_has_the_runs_accuracy(train, best):
    run = train(*EVERYTHING, "monitor.metric=val/loss", "monitor.mode=max")
    result = runner.load(run, best)
    images, labels = blobs(21, 1)
    logits = result.model(images).detach()
    assert (logits.argmax(1) == labels).double().mean() == pytest.approx(result.metrics["val/accuracy"])
    assert float(nn.functional.cross_entropy(logits, labels)) == pytest.approx(result.metrics["val/loss"])
    assert (result.metrics == record(run)["metrics"]) != best
    for inputs in (images, images.double().numpy(), list(images), Blobs(21, 1)):
        assert [row["class"] for row in result.predict(inputs)] == logits.argmax(1).tolist()


def test_a_regression_model_predicts_in_the_targets_units():
    inputs = torch.linspace(-1, 1, 48)[:, None]
    data, model = TensorDataset(inputs, 1000 + 50 * inputs[:, 0]), nn.Linear(1, 1)
    result = runner.train(*SMALL, "task=regression", "trainer.epochs=30", model=model, train=data, val=data)
    for _ in range(2):
        assert model(inputs)[:, 0].tolist() == pytest.approx(data.tensors[1].tolist(), abs=0.5)
        assert [row["value"] for row in result.predict(inputs)] == pytest.approx(data.tensors[1].tolist(), abs=0.5)


def test_predict_takes_the_paths_of_images():
    for name, colour in (("moss", "green"), ("sky", "blue")):
        Path("photos", name).mkdir(parents=True)
        for index in range(5):
            Image.new("RGB", (9, 9), colour).save(f"photos/{name}/{index}.png")
    runner.train(*SMALL, "data=image_folder", "data.root=photos", "data.size=4", "trainer.epochs=20", directory="run")
    result = runner.load("run")
    found = result.predict(["photos/sky/0.png", Path("photos/moss/1.png")])
    assert [(Path(row["input"]).name, row["class"]) for row in found] == [("0.png", "sky"), ("1.png", "moss")]
    assert len(result.predict("photos/sky")) == 5
    with pytest.raises(runner.ConfigError, match="does not exist"):
        result.predict("nowhere.png")


def test_bad_input_is_a_config_error_that_leaves_nothing(cli):
    for overrides, given, message in [
        (["trainer.epoch=1"], {}, "trainer.epochs"),
        (["model.dropout=0.5"], objects(), "model= takes the place"),
        ([Net()], {}, "by name"),
        (["--multirun"], {}, "command line"),
        ([], {"model": Net}, "not an nn.Module"),
        ([], {"train": DataLoader(Blobs(5))}, r"\.dataset"),
        ([], {"task": nn.MSELoss()}, "is a loss"),
        ([], {"train": blobs(5)}, "TensorDataset"),
        ([], {"callbacks": [Census]}, "is a class"),
        (["launcher.nproc=2"], {"train": [threading.Lock()] * 40}, "train= cannot be sent"),
    ]:
        with pytest.raises(runner.ConfigError, match=message):
            runner.train(*overrides, **given, directory="run")
        assert not Path("run").exists()


def test_a_run_asks_for_the_objects_that_it_was_given_and_takes_no_others(cli, train):
    Path("broken").touch()
    with pytest.raises(runner.RunError):
        runner.train(*SMALL, **objects(), callbacks={"slip": Broken("after_step", 4)}, directory="run")
    assert "runner.resume or runner.load" in cli("resume", "run", code=2).err
    with pytest.raises(runner.ConfigError, match="pass model="):
        runner.load("run").model  # noqa: B018
    with pytest.raises(runner.ConfigError, match="pass callbacks="):
        runner.resume("run", **objects())
    assert runner.resume("run", "callbacks.slip=null", **objects()).status == "finished"
    with pytest.raises(runner.ConfigError, match="builds model from its config"):
        runner.load(train(), model=Net())


SCRIPT = f"""
import sys, torch, runner
from tests.support.parts import Blobs, Net
print("the script begins")

class Mine(Net):
    pass

for seed, extra in ((3, []), (4, ["trainer.parallel=fsdp", "optimizer=adamw"])):
    torch.manual_seed(seed)
    net = Mine()
    overrides = [f"seed={{seed}}", *{SMALL}, *extra, *sys.argv[1:]]
    result = runner.train(*overrides, model=net, train=Blobs(50), val=Blobs(21, 1))
    assert result.model is net and result.evaluate()["val/accuracy"] == result.metrics["val/accuracy"]
    torch.save(net.state_dict(), f"{{seed}}.{{len(sys.argv)}}.{{__import__('os').environ.get('RANK', 0)}}.pt")
"""


@pytest.mark.parametrize("outside", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_script_without_a_main_guard_trains_twice_on_two_ranks(train, outside):
    Path("script.py").write_text(SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [*torchrun, "script.py"] if outside else ["script.py", "launcher.nproc=2"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("the script begins") == 1 + outside
    assert [record(path.parent)["world_size"] for path in Path("outputs").rglob("run.json")] == [2, 2]
    for seed, extra in ((3, []), (4, ["optimizer=adamw"])):
        saved = list(Path().glob(f"{seed}.*.pt"))
        assert len(saved) == 1 + outside
        for path in saved:
            assert_close(torch.load(path), weights(train(f"seed={seed}", *extra)))


@pytest.mark.slow
def test_fresh_ranks_report_a_refusal_and_a_failure():
    with pytest.raises(runner.ConfigError, match="matches no parameter"):
        runner.train(*SMALL, "launcher.nproc=2", "freezer=dynamic", "freezer.rules.a.regex=zzz", **objects())
    with pytest.raises(runner.RunError, match="tripped on purpose"):
        runner.train(*SMALL, "launcher.nproc=2", **objects(), callbacks=[Trip(2, "raise", rank=1)])

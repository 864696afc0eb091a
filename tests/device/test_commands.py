import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from runner.cli import COMMANDS
from runner.inference.load import Stored
from runner.inference.predict import predict
from tests.device.cases import QUIET, RECIPES, SIX_STEPS, assert_agree, assert_trained_alike, predicted, slow_but
from tests.support.parts import Net, blobs
from tests.support.runs import EVERYTHING, PARTS, TINY, assert_close, assert_same_run, callback, record, weights
from tests.support.samples import write_table


@pytest.fixture
def here(device):
    return [*TINY, f"trainer.device={device}", "launcher.nproc=1", "trainer.deterministic=true"]


def test_every_command_has_a_case():
    tests = [name for name in globals() if name.startswith("test_")]
    commands = COMMANDS.keys() - {"help", "cache"}  # These load no model.
    assert [c for c in commands if not any(name.startswith(f"test_{c.replace('-', '_')}_") for name in tests)] == []


def test_init_writes_a_project_that_trains_as_on_the_cpu(cli, spawn, device, monkeypatch):
    cli("init", "project")
    monkeypatch.chdir("project")
    for kind in (device, "cpu"):
        spawn(*QUIET, *SIX_STEPS, f"trainer.device={kind}", f"hydra.run.dir={kind}").wait(0)
    assert_trained_alike(device, "cpu", device)


@pytest.mark.parametrize("name", ["fashion_mnist_best", "table"])
def test_plan_is_the_cpus(cli, device, name):
    case = RECIPES[name]()
    assert cli("plan", *case.on(device), "--json").json() == cli("plan", *case.on("cpu"), "--json").json()
    assert "Trainable params" in cli("plan", *case.on(device)).out


@pytest.mark.parametrize("name", slow_but(["fashion_mnist", "table", "text"], "table"))
def test_find_lr_gives_the_cpus_losses(cli, device, name):
    case = RECIPES[name]()
    found, expected = (
        cli("find-lr", *case.on(kind), "--steps=10", "--end=0.003", "--json").json() for kind in (device, "cpu")
    )
    assert_agree([dict(enumerate(found["loss"]))], [dict(enumerate(expected["loss"]))], device)


def test_replay_repeats_the_step_and_finds_what_the_cpu_finds(train, cli, here, device):
    found, expected = (
        cli("replay", train("log.layers=true", "logger=tensorboard", base=base), "--step=7", "--json").json()
        for base in (here, TINY)
    )
    assert found["loss"] == found["recorded_loss"]
    assert [layer.pop("name") for layer in found["layers"]] == [layer.pop("name") for layer in expected["layers"]]
    for name in ("samples", "layers"):
        assert_agree(found[name], expected[name], device)


def test_diff_finds_the_update_at_which_runs_part(train, cli, here):
    runs = [train("optimizer=adamw", f"optimizer.weight_decay={decay}", base=here) for decay in (0.1, 0.2)]
    found = cli("diff", *runs, "--json", code=1).json()
    assert (found["step"], found["stage"], found["layer"]) == (0, "update", "backbone.1")


def test_check_finds_what_the_cpu_finds(cli, here):
    found, expected = (
        cli("check", *base, *EVERYTHING, "+model.unused=true", "--json", code=1).json() for base in (here, TINY)
    )
    assert [row["check"] for row in found if row["passed"] is False] == ["no_gradient"]
    assert [row["passed"] for row in found] == [row["passed"] for row in expected]


def test_verify_finds_the_same_bits(train, cli, here):
    assert "the same bits" in cli("verify", train(*EVERYTHING, base=here)).out


def test_resume_ends_with_the_same_bits(train, cli, here):
    run = train(*EVERYTHING, callback("Trip", at=8), base=here, code=143)
    cli("resume", run)
    assert_same_run(run, train(*EVERYTHING, base=here))


@pytest.mark.parametrize("leaves_the_device", [True, False])
def test_resume_goes_on_between_the_device_and_the_cpu(train, cli, device, leaves_the_device):
    first, second = (device, "cpu") if leaves_the_device else ("cpu", device)
    config = ["optimizer=adamw", "ema.decay=0.9", "launcher.nproc=1"]
    run = train(*config, f"trainer.device={first}", callback("Trip", at=8), code=143)
    cli("resume", run, f"trainer.device={second}")
    assert_close(weights(run), weights(train(*config)), 1e-4)


def test_branch_retraces_its_parent(train, cli, here):
    parent = train(*EVERYTHING, "checkpoint.keep_every=4", base=here)
    cli("branch", parent, "--step=4", "hydra.run.dir=child")
    assert_same_run("child", parent)


@pytest.mark.slow
def test_a_run_starts_from_another_runs_weights(train, device):
    case = RECIPES["table"]()
    start = f"init_from={train(base=case.on(device))}"
    assert_trained_alike(train(start, base=case.on(device)), train(start, base=case.on("cpu")), device)


def test_eval_scores_the_best_weights_of_a_cpus_run_on_other_data(train, cli, device):
    run = train(base=RECIPES["table"]().on("cpu"))
    write_table("other.csv", scale=100, seed=1)
    command = ["eval", run, "--best", "--data=other.csv"]
    assert_agree([cli(*command, f"trainer.device={device}").json()], [cli(*command).json()], device)


@pytest.mark.parametrize("recipe", ["table", "text", None])
def test_eval_gives_the_cpus_rows(train, cli, device, recipe):
    run = train(base=RECIPES[recipe]().on("cpu")) if recipe else train("~task", f"+task._target_={PARTS}.only_nonzero")
    for name in (device, "cpu"):
        cli("eval", run, f"trainer.device={name}", f"--samples={name}.jsonl")
    found, expected = (list(map(json.loads, Path(f"{n}.jsonl").read_text().splitlines())) for n in (device, "cpu"))
    assert_agree(found, expected, device)


def test_predict_draws_the_cpus_text_at_a_temperature(train, cli, device):
    run = train(base=RECIPES["text"]().on("cpu"))
    command = [run, "--text=a cab", "--temperature=1", "--seed=3", "--max-new-tokens=20"]
    assert predicted(cli, *command, f"trainer.device={device}") == predicted(cli, *command)


@pytest.mark.parametrize("form", slow_but(["program", "onnx"], "program"))
def test_export_writes_a_file_that_runs_on_the_cpu(train, cli, here, form):
    run, net, images = train(base=here), Net(), blobs(5)[0]
    cli("export", run, f"--{form}")
    if form == "program":
        found = torch.export.load(run / "export/model.pt2").module()(images)
    else:
        import onnxruntime

        session = onnxruntime.InferenceSession(run / "export/model.onnx", providers=["CPUExecutionProvider"])
        found = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    net.load_state_dict(weights(run))
    torch.testing.assert_close(found, net(images))


def test_export_refuses_to_work_on_the_device(train, cli, device):
    assert "export works on the CPU" in cli("export", train(), f"trainer.device={device}", code=2).err


def test_export_writes_hugging_face_folders_of_an_adapter(train, cli, device):
    run = train(base=RECIPES["lora"]().on(device))
    cli("export", run, "--huggingface", "-o", "adapter")
    cli("export", run, "--huggingface", "--merge", "-o", "merged")
    adapter, merged, base = map(
        load_file, ("adapter/adapter_model.safetensors", "merged/model.safetensors", "gpt2/model.safetensors")
    )
    layer = "transformer.h.0.attn.c_attn"
    down, up = (adapter[f"base_model.model.{layer}.lora_{side}.weight"] for side in "AB")
    assert up.any()
    torch.testing.assert_close(merged[f"{layer}.weight"], base[f"{layer}.weight"] + 2 * (up @ down).T)


def test_average_gives_the_cpus_weights_statistics_and_scores(train, cli, device):
    run = train("+model.batch_norm=true", "checkpoint.every_steps=5")
    found = cli("average", run, "--last=2", "-o", "there", f"trainer.device={device}").json()
    assert_agree([found], [cli("average", run, "--last=2", "-o", "here").json()], device)
    assert_close(weights("there"), weights("here"), 1e-4)


def test_predict_gives_the_cpus_probabilities_for_several_runs(train, device):
    runs, images = [train(f"seed={seed}") for seed in (0, 1)], blobs(5)[0]
    found, expected = (
        predict([Stored(str(run), [f"trainer.device={kind}"]) for run in runs], images, probabilities=True)
        for kind in (device, "cpu")
    )
    assert found == [pytest.approx(row, abs=1e-3) for row in expected]


def test_clean_leaves_what_eval_needs(train, cli, here):
    run = train(base=here)
    before = cli("eval", run).out
    assert "Removed" in cli("clean", run, "--yes").out
    assert cli("eval", run).out == before


def test_status_shows_a_stopped_run(train, cli, here):
    run = train(callback("Trip", at=8), base=here, code=143)
    assert "8/15" in cli("status", run).out


def test_tag_stays_on_a_run_that_resumes(train, cli, here):
    run = train(callback("Trip", at=8), base=here, code=143)
    cli("tag", run, "baseline")
    cli("resume", run)
    assert cli("compare", run, "--where=tag=baseline", "--json").json()[0]["n"] == 1


def test_compare_ranks_runs_of_both_devices(train, cli, here):
    runs = train(base=here), train("optimizer.lr=1e-6")
    found = cli("compare", *runs, "--metric=val/loss", "--json").json()
    assert [row["mean"] for row in found] == pytest.approx([record(run)["metrics"]["val/loss"] for run in runs])


def test_report_shows_the_run(train, cli, here):
    run = train(base=here)
    cli("report", run, "-o", "page.html")
    assert "val/accuracy" in Path("page.html").read_text()


@pytest.mark.parametrize(
    "way", slow_but(["sweep.parallel=1", "sweep.parallel=2", "sweep.share=true"], "sweep.parallel=1")
)
def test_a_sweeps_jobs_equal_their_runs_alone(train, spawn, here, way):
    config = [*here, *EVERYTHING, "lr_policy=wsd", "lr_policy.warmup_steps=3"]
    spawn("-m", *config, way, "trainer.max_steps=10,15", "hydra.sweep.dir=sweep").wait(0)
    assert bool(record("sweep/0").get("shared")) == (way == "sweep.share=true")
    for job, steps in enumerate((10, 15)):
        assert_same_run(f"sweep/{job}", train(f"trainer.max_steps={steps}", base=config))


@pytest.mark.slow
def test_halving_stops_the_weak_setting_and_finishes_the_other(train, spawn, here):
    config = [*here, "trainer.epochs=9", "monitor.metric=val/loss"]
    spawn("-m", *config, "sweep.prune=halving", "optimizer.lr=1e-6,1e-5,0.1", "hydra.sweep.dir=sweep").wait(0)
    assert record("sweep/0")["step"] < 45
    assert_same_run("sweep/2", train("optimizer.lr=0.1", base=config))


@pytest.mark.slow
def test_a_searchs_trials_equal_their_runs_alone(train, spawn, here):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "optimizer.lr=interval(0.01,0.1)"]
    spawn("-m", *here, *search, "hydra.sweep.dir=sweep").wait(0)
    assert_same_run("sweep/1", train(f"optimizer.lr={record('sweep/1')['config']['optimizer']['lr']}", base=here))

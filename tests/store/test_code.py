import json
import multiprocessing
import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

import runner
from runner.store.provenance import own, snapshot
from runner.store.provenance.copies import Copy
from runner.store.provenance.importer import importing
from runner.store.provenance.objects import given_code
from tests.support.runs import TINY, record

MODEL = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(16, 3))

    def forward(self, images):
        from my_parts.scale import SCALE
        return super().forward(images) * SCALE
"""
# It edits the model, and ends the first job as a bug would.
SABOTEUR = """
from pathlib import Path

class Edit:
    def after_step(self, run, *_):
        Path("my_parts/scale.py").write_text("SCALE = 0.0\\n")
        Path("seen.txt").write_text(__file__)
        if Path("broken").exists():
            raise RuntimeError("broken")
"""
MINE = "model._target_=my_model.Net"
EDIT = "callbacks.edit={_target_:my_edit.Edit}"


def forget():
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def scale(value):
    Path("my_parts/scale.py").write_text(f"SCALE = {value}\n")
    forget()


@pytest.fixture(autouse=True)
def project(workspace):
    Path("my_parts").mkdir()
    Path("my_model.py").write_text(MODEL)
    Path("my_edit.py").write_text(SABOTEUR)
    scale(1.0)
    yield
    forget()


def test_the_hash_follows_what_the_run_imports_and_nothing_else(train):
    first = train(MINE)
    Path("plot.py").write_text("print(1)\n")
    second = train(MINE, "seed=1")
    scale(2.0)
    hashes = [record(run)["code"]["hash"] for run in (first, second, train(MINE), train())]
    assert hashes[0] == hashes[1] != hashes[2] and hashes[3] is None
    assert list(record(first)["code"]["files"]) == ["my_model.py", "my_parts/scale.py"]
    assert (first / "code/my_parts/scale.py").read_text() == "SCALE = 1.0\n"
    assert "torch==" in (first / "code/packages.txt").read_text()


def test_one_run_uses_todays_code_names_the_change_and_takes_the_stored(train, cli):
    run, longer = train(MINE, "lr_policy=constant"), train(MINE, "lr_policy=constant", "trainer.epochs=4")
    before = cli("eval", run).json()["val/loss"]
    scale(0.0)
    today = cli("eval", run)
    assert today.json()["val/loss"] == pytest.approx(1.0986123) and "my_parts/scale.py" in today.err  # log(3)
    assert cli("eval", run, "--stored-code").json()["val/loss"] == before
    assert runner.load(run, code="stored").evaluate()["val/loss"] == pytest.approx(before)
    shutil.rmtree("my_parts")
    forget()
    assert "my_parts/scale.py (gone)" in cli("resume", run, "trainer.epochs=4", "--stored-code").err
    assert (run / "model.safetensors").read_bytes() == (longer / "model.safetensors").read_bytes()
    Path("my_parts").mkdir()
    scale(3.0)
    assert "my_parts/scale.py" in cli("resume", run, "trainer.epochs=5").err
    first, stored, changed = [record(run)["code"], *(resume["code"] for resume in record(run)["resumes"])]
    assert first["hash"] == stored["hash"] != changed["hash"]
    assert (run / changed["copy"] / "my_parts/scale.py").read_text() == "SCALE = 3.0\n"
    (run / "code.2/my_model.py").write_text("")
    assert "has been changed" in cli("eval", run, "--stored-code", code=2).err


def test_a_stale_pyc_is_not_run(train, cli):
    run, times = train(MINE), os.stat("my_parts/scale.py")
    py_compile.compile("my_parts/scale.py")
    scale(0.0)
    os.utime("my_parts/scale.py", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert cli("eval", run).json()["val/loss"] == pytest.approx(1.0986123)


@pytest.mark.parametrize("kind", [[], ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2"]])
def test_all_jobs_run_the_code_that_the_sweep_began_with(train, spawn, kind):
    expected = train(MINE)
    workers = ["loader=multi_epoch", "loader.num_workers=1"] if not kind else []
    spawn("-m", *TINY, MINE, EDIT, *kind, *workers, "+n=0,1", "sweep.parallel=1", "hydra.sweep.dir=s").wait(0)
    assert Path("s/1/model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    assert record("s/0")["code"] == record("s/1")["code"]
    assert Path("seen.txt").read_text() == str(Path("my_edit.py").absolute())
    assert Path("s/1/code/my_model.py").samefile("s/code/my_model.py")


def test_a_resumed_sweep_keeps_its_code_until_it_is_told_otherwise(spawn):
    Path("broken").touch()
    spawn("-m", *TINY, MINE, EDIT, "seed=0,1", "sweep.parallel=1", "hydra.sweep.dir=s").wait(1)
    Path("my_edit.py").write_text("class Edit:\n    def after_step(self, *_):\n        pass\n")
    again = spawn("resume", "s")
    again.wait(1)
    assert "my_edit.py" in again.output and "--current-code" in again.output
    assert 'raise RuntimeError("broken")' in record("s/0")["error"]
    spawn("resume", "s", "--current-code").wait(0)
    assert record("s/0")["resumes"][-1]["code"]["hash"] != record("s/0")["code"]["hash"]


def test_a_spawned_process_runs_the_stored_code(train):
    run = train(MINE)
    scale(0.0)
    with importing(os.getcwd(), Copy(run / "code")), multiprocessing.get_context("spawn").Pool(1) as pool:
        program = f"__import__('sys').path.append({os.getcwd()!r}) or __import__('my_parts.scale').scale.SCALE"
        assert pool.apply(eval, [program]) == 1.0


@pytest.mark.slow
def test_submitit_jobs_have_the_code_and_the_config_that_the_sweep_began_with(train, spawn):
    expected = train(MINE)
    Path("conf/model").mkdir(parents=True)
    Path("conf/runner.yaml").write_text("{}")
    Path("conf/model/mine.yaml").write_text("_target_: my_model.Net\n")
    with Path("my_edit.py").open("a") as file:
        file.write('        Path("conf/model/mine.yaml").write_text("_target_: gone.Net")\n')
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "+n=0,1", "hydra/launcher=submitit_local"]
    spawn("-m", *TINY, "model=mine", EDIT, *search, "sweep.parallel=1", "hydra.sweep.dir=s").wait(0)
    assert Path("s/1/model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()


def test_the_copy_has_only_source_and_says_what_it_left_out(train, monkeypatch):
    for name in (".env", ".hidden/a.py", "env/pyvenv.cfg", "env/a.py", "outputs/a.py", "table.csv", "tools/a.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("")
    Path("large.py").write_text("#" * (snapshot.FILE_BYTES + 1))
    Path("keys.py").write_text('API_KEY = "sk-0123456789"\n')
    Path("images").mkdir()
    for number in range(30):
        Path(f"images/{number}.png").touch()
    monkeypatch.setattr(own, "MOST_IN_FOLDER", 30)
    manifest = json.loads((train(MINE) / "code/code.json").read_text())
    modules = {name for name in manifest["files"] if name.endswith(".py")}
    assert modules == {"my_model.py", "my_edit.py", "my_parts/scale.py", "tools/a.py"}
    assert set(manifest["left_out"]) == {"large.py", "keys.py", "images/"}
    assert "large.py" in train.result.out


def test_a_package_outside_the_working_directory_is_copied_and_run(train, cli, monkeypatch, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("editable")
    shutil.move("my_parts", elsewhere)
    monkeypatch.syspath_prepend(elsewhere)
    run = train(MINE)
    (elsewhere / "my_parts/scale.py").write_text("SCALE = 0.0\n")
    forget()
    assert cli("eval", run, "--stored-code").json()["val/loss"] == pytest.approx(record(run)["metrics"]["val/loss"])


def test_the_diff_has_only_copied_files_and_git_is_left_alone(train):
    Path(".env").write_text("A=1\n")
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@b commit -qm a"):
        subprocess.run(["git", *command.split()], check=True)
    Path(".env").write_text("A=2\n")
    scale(2.0)
    os.utime("my_model.py", (1, 1))
    index = Path(".git/index").read_bytes()
    run = train(MINE)
    diff = (run / "code/git.diff").read_text()
    assert "+SCALE = 2.0" in diff and ".env" not in diff and record(run)["code"]["git"]["dirty"]
    assert Path(".git/index").read_bytes() == index


def test_given_objects_are_told_apart_by_their_code_and_not_by_the_script():
    def hashed(activation="relu", seed=0, width=3):
        script = f"""
from torch import nn
seed = {seed}{chr(10) * seed}
def squash(x): return x.{activation}()
class Net(nn.Linear):
    def forward(self, x): return squash(super().forward(x))
"""
        exec(script, names := {"__name__": "__main__"})
        return given_code({"model": nn.Sequential(names["Net"](2, width))}).hash

    assert hashed() == hashed(seed=1)
    assert len({hashed(), hashed("tanh"), hashed(width=4)}) == 3


def test_stored_code_is_refused_where_it_cannot_work(train, cli):
    run = train()
    with pytest.raises(runner.ConfigError, match="cannot apply to callbacks="):
        runner.resume(run, callbacks=[object()], code="stored")
    shutil.rmtree(run / "code")
    assert "no copy" in cli("eval", run, "--stored-code", code=2).err


def test_runners_own_checkout_is_not_taken_for_the_users_code():
    assert not own.is_own(own.__file__) and not own.is_own(__file__)

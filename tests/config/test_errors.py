import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from runner.config.tree import escaped
from tests.support.runs import PARTS, TINY, callback, record

REFUSED = [
    ("optimizer=sdg", ['"sdg"', '"sgd"']),
    ("optimzer=sgd", ["optimzer", '"optimizer"']),
    ("trainer.epoch=3", ['"trainer.epochs"']),
    ("lr=0.1", ['"optimizer.lr"']),
    ("optimizer._target_=torch.optim.Adamw", ["optimizer._target_", "torch.optim.AdamW"]),
    (f"model._target_={PARTS}.Nett", ["model._target_", f"{PARTS}.Net"]),
    ("model._target_=nowhere.Net", ['no module "nowhere"']),
    ("+model.dropuot=0.1", ["model.dropuot", '"dropout"']),
    ("+model.dropout=3", ["model:", "ValueError", "parts.py"]),
    ("monitor.metric=val/acuracy", ["monitor.metric", '"val/accuracy"']),
    ("loader.batch_size=-1", ["loader.batch_size", "-1", "1 or more"]),
    ("trainer.precision=bf61", ["trainer.precision", "bf16"]),
    ("trainer.compile=maybe", ["trainer.compile", "true or false"]),
    ("optimizer.lr=fast", ["optimizer.lr", "'fast'"]),
    ("data.size=0", ["data.train", "empty"]),
    (f"data.train._target_={PARTS}.Stream", ["IterableDataset", "__getitem__"]),
    ("data.val=null early_stop.patience=2", ["early_stop.patience", "data.val"]),
    ("data=csv", ["data.path has no value"]),
    ("data=csv data.path=gone.csv data.target=y", ["gone.csv", "does not exist"]),
    ("init_from=gone.pt", ["init_from", "gone.pt"]),
    ("loader=in_memory", ["loader=multi_epoch"]),
    ("loader.batch_size=60 loader.drop_last=true", ["60", "50 training samples"]),
    ("launcher.nproc=13", ["12 samples", "13 ranks"]),
    ("launcher.nnodes=2", ["launcher.rdzv_endpoint"]),
    ("checkpoint.prefix=a/b", ["checkpoint.prefix"]),
    ("seed=0,1", ["--multirun"]),
    ("lr_policy=multistep lr_policy.milestones=[9,4]", ["lr_policy.milestones[1]", "rising"]),
    ("lr_policy.warmup_steps=2 lr_policy.warmup_epochs=1", ["both set"]),
    ("lr_policy=siamfcpp trainer.epochs=21", ["lr_policy.schedule[1]", "100 steps", "105"]),
    ("lr_policy=siamfcpp lr_policy.schedule=['{oops']", ["lr_policy.schedule[0]", "JSON"]),
    ("lr_policy=siamfcpp lr_policy.schedule=[{name:CosinLR}]", ["lr_policy.schedule[0]", '"CosineLR"']),
    ("lr_policy=phases lr_policy.phases.1.kind=cosin", ["lr_policy.phases.1.kind", '"cosine"']),
    ("freezer=dynamic freezer.rules.late.regex=bakbone", ["freezer.rules.late.regex", "backbone.1."]),
    ("freezer=dynamic freezer.rules.late.regex='(a'", ["freezer.rules.late.regex", "not a valid regex"]),
    ("freezer=dynamic freezer.rules.all.regex='.'", ["freezer.rules.all", "no parameter is left"]),
    ("lr_multiplier=rules lr_multiplier.rules.a.regex=head", ["lr_multiplier.rules.a.ratio is missing"]),
    (callback("Unsaveable"), ["callbacks.unsaveable.where", "state_dict"]),
    (callback("Net"), ["callbacks.net", "after_step"]),
]


@pytest.mark.parametrize(("overrides", "words"), REFUSED, ids=[case[0][:50] for case in REFUSED])
def test_bad_config_exits_2_names_the_fix_and_leaves_nothing(cli, overrides, words):
    message = cli(*TINY, *overrides.split(), code=2).err
    assert [word for word in words if word not in message] == [], message
    assert list(Path().iterdir()) == []


def test_mistyped_command_gets_the_nearest(cli):
    assert '"resume"' in cli("resme", "somewhere", code=2).err


def test_settings_that_nothing_reads_get_a_warning(train):
    train(
        "+sed=3", "+trainer.epohcs=2", "lr_policy=siamfcpp", "optimizer.lr=0.5", "+width=0.1", "+model.dropout=${width}"
    )
    warnings = train.result.err
    assert 'sed is ignored: nothing reads it. Did you mean "seed"?' in warnings
    assert "trainer.epohcs is ignored" in warnings
    assert "optimizer.lr is ignored" in warnings
    assert "width" not in warnings


def test_a_run_is_never_overwritten(train, cli):
    run = train()
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "resume" in cli(*TINY, "seed=1", f"hydra.run.dir={run}", code=2).err
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_foreign_checkpoints_are_not_written_over(cli):
    Path("old/checkpoints").mkdir(parents=True)
    assert "checkpoints exists" in cli(*TINY, "hydra.run.dir=old", code=2).err


def test_flags_may_stand_among_overrides(cli):
    config = OmegaConf.create(cli("seed=4", TINY[0], "model=net", "--cfg", "job", "optimizer=adam").out)
    assert (config.seed, config.model._target_, config.optimizer._target_) == (4, f"{PARTS}.Net", "torch.optim.Adam")


def test_hydra_interpolations_see_the_run_directory(train):
    run = train("+data.train.journal=${hydra:runtime.output_dir}/read.txt")
    assert record(run)["config"]["data"]["train"]["journal"] == f"{run}/read.txt"


def test_help_cfg_and_typos_do_not_import_torch():
    script = """if True:
        import sys
        from runner.cli import main
        codes = [main(["--help"]), main(["--cfg", "job"]), main(["sed=3"]), main(["compare", "."])]
        assert codes == [0, 0, 2, 2] and "torch" not in sys.modules, codes
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "runner resume DIR" in result.stdout


@pytest.mark.parametrize("text", ["${seed}", r"\${seed}", r"a\\${b", r"^\d{2}$"])
def test_resolved_text_is_not_resolved_again(text):
    assert OmegaConf.create(escaped({"seed": 1, "text": text})).text == text


def test_missing_extra_gives_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert 'pip install ".[vision]"' in cli("model=timm", code=2).err


def test_hydra_settings_that_have_no_effect_get_a_warning(train):
    train("hydra.job.chdir=true", "hydra.verbose=true", "hydra/job_logging=stdout")
    assert "hydra/job_logging is ignored" in train.result.err
    assert train.result.err.count("is ignored") == 1
    train()
    assert "ignored" not in train.result.err


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        ("optimizer: {lr: 0.5}", 0, "# @package _global_"),
        ("defaults: [{override /model: cnn}]", 2, "# @package _global_"),
        ("# @package _global_\ndefaults: [{override /modle: cnn}]", 2, "experiment/mine"),
    ],
)
def test_a_fault_in_a_recipe_is_blamed_on_its_file(cli, content, code, words):
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/mine.yaml").write_text(content)
    assert words in cli("plan", "--config-dir=own", "experiment=mine", code=code).err

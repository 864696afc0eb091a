"""Errors and warnings name the cause, and the advice in them works."""

import json
import math
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

import runner
from runner.errors import ConfigError, RunError
from tests.support.runs import PARTS, TINY, record

SHORT = ["trainer.epochs=1", "trainer.threads=1", "trainer.device=cpu", "logger=none"]


def points(size):
    return TensorDataset(torch.linspace(-1, 1, 2 * size).view(size, 2), torch.arange(size) % 2)


@pytest.mark.parametrize(
    ("chosen", "typed", "option", "expected"),
    [
        ([], [f"task._target_={PARTS}.two_losses"], "task=classification", {}),
        (["task=regression"], [f"task._target_={PARTS}.two_losses"], "task=regression", {}),
        ([], ["optimizer._target_=torch.optim.Adam", "optimizer.lr=0.002"], "optimizer=sgd", {"lr": 0.002}),
    ],
)
def test_an_argument_left_from_an_option_is_traced_to_it_and_the_overrides_work(train, chosen, typed, option, expected):
    train(*chosen, *typed, code=2)
    message, (key, target) = train.result.err, typed[0].split("._target_=")
    assert f"comes from the option {option} ({option.replace('=', '/')}.yaml)" in message
    old, new = map(shlex.split, re.search(r"replace (.*) with: (.*)", message).groups())
    assert old == typed and new[:2] == [f"~{key}", f"+{key}._target_={target}"]
    assert record(train(*chosen, *new))["config"][key].items() >= {"_target_": target, **expected}.items()


def test_plan_and_sweeps_trace_a_leftover_argument_too(cli):
    for command in (["plan"], ["--multirun", "seed=0,1"]):
        assert "'~task' +task._target_=" in cli(*command, *TINY, f"task._target_={PARTS}.two_losses", code=2).err


def test_an_argument_that_the_user_typed_is_not_blamed_on_the_option(train):
    train("~task", f"+task._target_={PARTS}.two_losses", "+task.weight=2", code=2)
    assert 'takes no "weight"' in train.result.err and "option" not in train.result.err


@pytest.mark.parametrize(
    ("overrides", "pieces"),
    [
        (["~data.train._target_"], ["data.train needs", "a data set", "it has only size, noise", "mine.MyDataset"]),
        (["data.train=photos"], ["a data set", "it is 'photos'"]),
        (["~optimizer._target_"], ["an optimizer", "it has only lr", "torch.optim.AdamW"]),
        (["callbacks.log.every=2"], ["callbacks.log needs", "it has only every", "mine.MyCallback"]),
    ],
)
def test_a_node_without_a_target_is_shown_with_an_example_that_suits_it(train, overrides, pieces):
    train(*overrides, code=2)
    assert [piece for piece in pieces if piece not in train.result.err] == []


@pytest.mark.parametrize(
    "item",
    [lambda n: object(), lambda n: torch.zeros(n + 1), lambda n: [0.0] * (n + 1), lambda n: {str(n): 0.0}],
    ids=["type", "shape", "length", "fields"],
)
def test_samples_that_torch_cannot_collate_name_the_key(item):
    with pytest.raises(RunError, match=r"set data\.collate to a function"):
        runner.train(*SHORT, model=torch.nn.Linear(2, 2), train=[(item(n), n % 2) for n in range(8)])


def test_a_deleted_best_checkpoint_is_told_from_one_that_never_was(train, cli):
    deleted, never = train(), train("data.val=null")
    (deleted / "checkpoints/best.pt").unlink()
    for run, cause in ((deleted, "best.pt has been deleted or moved"), (never, "it has not been validated")):
        message = cli("export", run, "--best", code=2).err
        assert cause in message and "out --best" in message
        with pytest.raises(ConfigError, match=f"{cause}.*out best=True"):
            runner.load(run, best=True).model  # noqa: B018


@pytest.mark.parametrize("command", ["resume", "branch"])
def test_data_that_an_override_has_changed_names_the_key_and_both_values(train, cli, command):
    Path("text.txt").write_text("the cat sat on the mat. " * 40)
    run = train(
        "data=text", "data.path=text.txt", "data.context=8", "model=gpt", "task=language_model", *SHORT, base=[]
    )
    message = cli(command, run, "data.context=4", "trainer.epochs=2", code=2).err
    assert re.findall(r"changes (\S+) from (\S+) to (\d+)", message) == [("data.context", "8", "4")]


def test_advice_in_python_names_arguments_and_they_work():
    given = {"model": torch.nn.Linear(2, 2)}
    result = runner.train(*SHORT, train=points(8), directory="--best", **given)
    with pytest.raises(ConfigError, match=r"resume with accept_data=True") as caught:
        runner.resume("--best", "trainer.epochs=2", train=points(9), **given)
    assert "--accept-data" not in str(caught.value)
    with pytest.raises(ConfigError, match=r"^dataset=: \S*nowhere does not exist"):
        result.evaluate("nowhere")
    with pytest.raises(ConfigError, match=r"/--best has no best checkpoint"):
        runner.load("--best", best=True)
    assert runner.resume("--best", "trainer.epochs=2", train=points(9), accept_data=True, **given).status == "finished"


def test_a_change_of_length_gives_the_learning_rate_before_and_after(train, cli):
    run = train("lr_policy.warmup_share=0", "optimizer.lr=0.1")
    result = cli("resume", run, "trainer.epochs=6")
    found = re.search(r"from 15 to 30 steps.* was (\S+) at iter 14, and continues at (\S+)\.", result.out + result.err)
    cosine = [0.05 * (1 + math.cos(math.pi * share)) for share in (14 / 15, 15 / 30)]
    assert list(map(float, found.groups())) == pytest.approx(cosine, rel=0.01)


@pytest.mark.parametrize(
    ("command", "possible"),
    [
        ("report -o fig.pdf", ".html"),
        ("report -o table.CSV", ".html"),
        ("predict -o m.png", ".csv"),
        ("predict -o m.json", "--json"),
        ("predict --json -o m.csv", ".jsonl"),
    ],
)
def test_a_suffix_of_another_format_is_refused_before_the_run_is_read(cli, command, possible):
    message = cli(*command.split(), "no_such_run", code=2).err
    assert "would not be a" in message and possible in message
    assert not list(Path().iterdir())


def test_a_suffix_that_fits_or_promises_nothing_is_taken(train, cli):
    Path("rows.csv").write_text("x,y\n" + "".join(f"{n * 7 % 11},{'ab'[n % 2]}\n" for n in range(20)))
    run = train("data=csv", "data.path=rows.csv", "data.target=y", *SHORT, base=[])
    for name in ("rows", "rows.txt", "lr0.1", "out.csv"):
        cli("predict", run, "rows.csv", "-o", name)
        assert len(Path(name).read_text().splitlines()) == 21
    for name in ("rows.json", "rows.jsonl"):
        cli("predict", run, "rows.csv", "--json", "-o", name)
        assert len(list(map(json.loads, Path(name).read_text().splitlines()))) == 20
    cli("report", run, "-o", "page.htm")
    assert "<html" in Path("page.htm").read_text()


@pytest.fixture
def hydra_project():
    """Laid out as in Hydra's tutorial, with groups that the defaults list chooses from."""
    files = {
        "my_app.py": "import hydra\n",
        "conf/config.yaml": "defaults:\n  - db: mysql\n  - model: small\n  - _self_\n\nseed: 7\n",
        "conf/db/mysql.yaml": "driver: mysql\n",
        "conf/db/postgresql.yaml": "driver: postgresql\n",
        "conf/model/small.yaml": f"_target_: {PARTS}.Net\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    yield files
    assert {name: Path(name).read_text() for name in files} == files


def test_a_hydra_project_is_adopted_by_the_command_that_init_and_the_warning_name(hydra_project, cli, train):
    assert "`runner init --adopt`" in cli("--cfg", "job").err
    assert "runner init --adopt" in cli("init", code=2).err
    assert {str(path) for path in Path().rglob("*.*")} == hydra_project.keys()
    told = cli("init", "--adopt").out
    assert f"model is {PARTS}.Net" in told and "data.train is runner's built-in" in told
    config = record(train("db=postgresql", base=[word for word in TINY if word != "model=net"]))["config"]
    assert (config["seed"], config["db"], config["model"]["_target_"]) == (7, {"driver": "postgresql"}, f"{PARTS}.Net")
    assert "config.yaml is ignored" not in train.result.out + train.result.err
    assert "exists already" in cli("init", "--adopt", code=2).err


@pytest.mark.parametrize(("answer", "code"), [("y", 0), ("", 2)])
def test_init_asks_in_a_terminal_before_it_adopts(hydra_project, cli, monkeypatch, answer, code):
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(type(stream), "isatty", lambda _: True)
    monkeypatch.setattr("builtins.input", lambda question: answer)
    cli("init", code=code)
    assert Path("conf/runner.yaml").exists() == (answer == "y") and not Path("mine.py").exists()


def test_init_can_write_its_example_beside_a_hydra_project(hydra_project, cli):
    cli("init", "--no-adopt")
    assert "_target_: mine.Net" in cli("--cfg", "job").out


def test_there_is_nothing_to_adopt_without_a_config(cli):
    assert "config.yaml does not exist" in cli("init", "--adopt", code=2).err

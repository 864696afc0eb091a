import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from runner.store.redaction import says_secret
from tests.support.runs import TINY, record

VALUE = "s3cr3t-0123456789"


class Client:
    """A callback or a logger that is careless with what it gets."""

    def __init__(self, header, run=None):
        Path("got").write_text(f"{header} {os.environ.get('INNER_TOKEN')}")
        Path("shown").write_text(str(run and run.config))
        logging.getLogger("mine").warning("connecting with %s", header)

    def after_step(self, *_):
        pass

    def scalars(self, step, values):
        pass


@pytest.fixture(autouse=True)
def client(workspace, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", VALUE)
    return f"_target_:{__name__}.Client"


def holders(directory):
    return {path.name for path in Path(directory).rglob("*") if path.is_file() and VALUE.encode() in path.read_bytes()}


@pytest.mark.parametrize(
    "name", ["token", "a.hf_token", "api_key", "apiKey", "db.password", "client_secret", "wandb.key"]
)
def test_names_of_secrets(name):
    assert says_secret(name)


@pytest.mark.parametrize(
    "name", ["tokenizer", "max_tokens", "eos_token", "input_key", "pad_token_id", "key_file", "PWD"]
)
def test_names_that_only_look_like_it(name):
    assert not says_secret(name) and not says_secret(name, from_environment=True)


def test_a_secret_is_stored_as_its_reference_and_read_again(train, cli, client, monkeypatch):
    monkeypatch.setenv("PLAIN", "plain")
    run = train(
        "+login=${oc.env:MY_TOKEN}",
        f"+logger={{{client},run:auto,header:'Bearer ${{login}} ${{oc.env:PLAIN}}'}}".replace("+", "++", 1),
        "+hydra.job.env_set.INNER_TOKEN=${oc.env:MY_TOKEN}",
        "hydra.job.env_copy=[MY_TOKEN]",
    )
    assert Path("got").read_text() == f"Bearer {VALUE} plain {VALUE}"
    assert record(run)["config"]["logger"]["header"] == "Bearer ${oc.env:MY_TOKEN} plain"
    assert not holders(run) and "${oc.env:MY_TOKEN}" in Path("shown").read_text()
    monkeypatch.delenv("MY_TOKEN")
    cli("eval", run, "trainer.threads=2")
    assert "Set the environment variable MY_TOKEN" in cli("resume", run, "trainer.epochs=4", code=2).err
    monkeypatch.setenv("MY_TOKEN", VALUE + "-new")
    cli("resume", run, "trainer.epochs=4")
    assert Path("got").read_text() == f"Bearer {VALUE}-new plain {VALUE}-new"
    assert not holders(run)


def test_the_name_of_the_key_is_enough(train, monkeypatch):
    monkeypatch.setenv("PLAIN", VALUE)
    run = train("+a=${oc.env:PLAIN}", "+db.password=${a}", "+b=[x,${a}]", "+c=${db}", "+d='${oc.decode:${a}}'")
    assert not holders(run)
    assert record(run)["config"]["b"] == ["x", "${oc.env:PLAIN}"]


def test_a_secret_typed_in_clear_stays_only_where_a_resume_needs_it(train, cli, client, monkeypatch):
    monkeypatch.delenv("MY_TOKEN")
    run = train(f"+api_key={VALUE}", f"++logger={{{client},run:auto,header:${{api_key}}}}")
    assert "api_key=${oc.env:NAME}" in train.result.err
    cli("resume", run, "trainer.epochs=4", f"api_key={VALUE}2")
    assert Path("got").read_text().startswith(f"{VALUE}2") and VALUE not in Path("shown").read_text()
    assert {name for name in holders(run) if not name.endswith(".pt")} == {"run.json", "config.yaml"}
    assert VALUE not in str({key: value for key, value in record(run).items() if key != "config"})
    assert "as the run recorded" in cli("replay", run, "--step", 3).out
    assert VALUE not in cli("compare", run, train("+api_key=another-one")).out


@pytest.mark.parametrize("kind", [[], ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=1"]])
def test_a_sweep_stores_no_secret(kind):
    Path("my_client.py").write_text(
        "class C:\n    def __init__(self, h):\n        open('got', 'w').write(h)\n    def after_step(self, *_): pass\n"
    )
    callback = "callbacks.c={_target_:my_client.C,h:'x ${oc.env:MY_TOKEN}'}"
    values = "seed=0,1" if kind else "seed=0"
    arguments = [*TINY, *kind, values, callback, "hydra.job.env_copy=[MY_TOKEN]", "hydra.sweep.dir=s"]
    # Not `spawn`, whose fork server keeps the environment of the first test that used it.
    subprocess.run([sys.executable, "-m", "runner", "-m", *arguments], check=True, timeout=120)
    assert Path("got").read_text() == f"x {VALUE}" and not holders("s")

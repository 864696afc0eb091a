"""A URL where a local path belongs is refused, and leaves no folder named after its scheme."""

import os

import pytest

import runner
from runner.errors import ConfigError
from tests.support.runs import TINY, said

URL = "s3://bucket/run"


@pytest.mark.parametrize(
    ("key", "arguments"),
    [
        ("hydra.run.dir", [*TINY, f"hydra.run.dir={URL}"]),
        ("hydra.run.dir", [*TINY, f"hydra.run.dir={URL}", "hydra.job.chdir=true"]),
        ("hydra.sweep.dir", ["-m", *TINY, "seed=0,1", f"hydra.sweep.dir={URL}"]),
        ("data.root", ["experiment=fashion_mnist", f"data.root={URL}"]),
        ("data.path", ["plan", "experiment=table", "data.target=y", f"data.path={URL}.csv"]),
        ("data.test_path", ["experiment=table", "data.target=y", "data.path=a.csv", f"data.test_path={URL}.csv"]),
        ("runner report", ["report", ".", "-o", f"{URL}.html"]),
        ("runner eval", ["eval", ".", "--samples", f"{URL}.csv"]),
    ],
)
def test_a_url_is_refused_by_name(cli, key, arguments):
    assert f"{key} takes a local path, not a URL (s3://)" in said(cli(*arguments, code=2))
    assert not os.listdir()


def test_a_branch_and_the_python_api_refuse_one_too(cli, train):
    cli("branch", train("trainer.epochs=1"), "--step", "0", f"hydra.run.dir={URL}", code=2)
    with pytest.raises(ConfigError, match=r"checkpoint\.mirror"):
        runner.train("logger=none", directory=URL)
    assert os.listdir() == ["run0"]


@pytest.mark.parametrize("command", ["eval", "compare", "status", "tag", "clean"])
def test_a_command_that_reads_runs_says_how_to_download_a_mirror(cli, command):
    assert "runner resume URL hydra.run.dir=DIR" in cli(command, "s3://bucket/run", code=2).err

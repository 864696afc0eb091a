from pathlib import Path

import pytest

from tests.support.runs import record


def test_init_and_then_runner_train_the_users_own_model(cli):
    cli("init")
    cli()
    (run,) = Path("outputs").glob("*/*")
    assert record(run)["config"]["model"]["_target_"] == "mine.Net"
    assert record(run)["metrics"]["val/accuracy"] > 0.9


def test_init_takes_a_directory(cli):
    assert "cd 'my project' && runner" in cli("init", "my project").out
    assert Path("my project/conf/runner.yaml").is_file()


@pytest.mark.parametrize("name", ["mine.py", "conf"])
def test_init_writes_nothing_where_a_file_is_in_the_way(cli, name):
    Path(name).write_text("precious")
    assert name in cli("init", code=2).err
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "precious")]

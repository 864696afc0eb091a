from pathlib import Path

import pytest

from runner.config.compose import composer, make_spec


@pytest.fixture
def write():
    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    return write


@pytest.fixture
def compose():
    """The spec of a command line. A folder `own` is its --config-dir."""

    def compose(*overrides, **flags):
        with composer(["own"] if Path("own").is_dir() else [], **flags) as hydra:
            return make_spec(hydra.compose(overrides), "run")

    return compose

import pytest

from tests.assembly.test_frozen import BESIDE_BASE, TAUGHT, from_run
from tests.device.cases import Case, check_against_the_cpu
from tests.support.runs import TINY


@pytest.mark.parametrize("kind", ["frozen", "adapter_off"])
def test_a_teacher_and_the_base_are_on_the_device_in_training_and_eval(train, cli, device, kind):
    overrides = BESIDE_BASE if kind == "adapter_off" else [*TAUGHT, from_run(train("trainer.max_steps=1", "seed=1"))]
    check_against_the_cpu(Case([*TINY, *overrides]), train, cli, device)

"""Small classifiers, where the loop's own cost shows."""

from benchmarks import contenders as c
from benchmarks.alternating import Alternating
from benchmarks.race import race, race_in_turns
from benchmarks.workload import Workload

EAGER = {"tuned loop": c.tuned, "runner": c.runner}
COMPILED = {"tuned loop, compiled": c.tuned_compiled, "runner, compiled": c.runner_compiled}
_PEERS = {"tutorial loop": c.tutorial, "Lightning": c.lightning, "Accelerate": c.accelerate, "Ignite": c.ignite}


def mlp(repeats: int, device: str = "cpu") -> None:
    race_in_turns(Alternating("mlp", steps=3000, warm_up=200, device=device), EAGER | COMPILED | _PEERS, repeats)


def cnn(repeats: int, device: str = "cpu") -> None:
    race(Workload("cnn", steps=220, warm_up=20, device=device), EAGER | _PEERS, repeats)


def ddp(repeats: int, device: str = "cpu") -> None:
    work = Workload("mlp", steps=1600, warm_up=100, ranks=2, device=device)
    race(work, EAGER | COMPILED | {"Lightning": c.lightning}, repeats)


def slices(repeats: int, device: str = "cpu") -> None:
    entrants = {"DDP with accumulate=2": c.runner_accumulating, "slices=4": c.runner_sliced}
    race(Workload("cnn", steps=220, warm_up=20, ranks=2, device=device), entrants, repeats)

"""`make gpu-check`: tests/device on CUDA, then short benchmarks on made-up data, as tables for the manual."""

import subprocess
import sys
import time
from dataclasses import replace

from benchmarks import photos, text
from benchmarks.loops import COMPILED, EAGER
from benchmarks.race import race
from benchmarks.workload import Workload

_SECONDS = 465  # for the suites. What has not ended by then is stopped.


def tables(device: str, devices: int, deadline: float | None, tiny: bool = False) -> None:
    """The quick contenders come first. `tiny` is for trying this on a CPU."""
    steps = {"steps": 3, "warm_up": 1} if tiny else {}
    mlp = replace(Workload("mlp", 2000, 200, device=device, made_up=True), **steps)
    size = {"width": 8, "context": 8, "depth": 1} if tiny else text.GPT2_SMALL
    with (
        text.library_text(100_000 if tiny else 1_000_000) as file,
        photos.made_up_photos(*((8, 4, (200, 150)) if tiny else (256, 4))) as root,
    ):
        gpt = replace(text.Text("gpt", 40, 10, device=device, batch=8, bf16=True, file=file, **size), **steps)
        resnet = photos.Photos("photos", 24, 8, device=device, batch=64, bf16=True, root=root)
        resnet = replace(resnet, batch=4, size=32, **steps) if tiny else resnet
        for title, work, entrants in (
            ("An MLP", mlp, EAGER | {"runner, compiled": COMPILED["runner, compiled"]}),
            ("ResNet-18 on large photos, in bf16", resnet, photos.ENTRANTS),
            *([("An MLP on two ranks", replace(mlp, ranks=2), EAGER)] if devices > 1 else []),
            ("GPT-2 small, in bf16", gpt, EAGER | text.PEERS | COMPILED),
        ):
            print(f"\n### {title}\n", flush=True)
            race(work, entrants, 1, deadline)


def main() -> int:
    import torch

    if not torch.cuda.is_available():
        print("make gpu-check needs a CUDA device, and torch finds none. `make bench` runs on a CPU.", file=sys.stderr)
        return 2
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n", "4", "--device=cuda", "-m", "not slow", "tests/device"]
    )
    print(f"\n## {torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"\nThe GPU tests {'FAILED' if tests.returncode else 'passed'}.")
    tables("cuda", torch.cuda.device_count(), time.monotonic() + _SECONDS)
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())

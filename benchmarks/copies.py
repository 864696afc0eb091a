"""What the search for copies adds to the start of a run, by a timer around it in a process of its own."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

IMAGES = 50_000
_RUN = ["data=image_folder", "data.size=32", "model=mlp", "logger=none", "trainer.threads=1", "trainer.device=cpu"]
_MARK = "Timed: "


def copies(_: int, images: int = IMAGES) -> None:
    """The start lasts from the command to the search, which is the last work before the first step."""
    print("| Images | Different sizes | The start without the search | The search | It adds |\n|---|---|---|---|---|")
    for suffix, variants in (("png", [[]]), ("bmp", [[], ["data.verify=false"]])):
        with tempfile.TemporaryDirectory() as scratch:
            sizes = _write(Path(scratch, "images"), suffix, images)
            for number, keys in enumerate(variants):
                places = [f"data.root={scratch}/images", f"hydra.run.dir={scratch}/run{number}"]
                began = time.time()
                command = [sys.executable, "-m", "benchmarks.copies", *_RUN, *places, *keys]
                said = subprocess.run(command, capture_output=True, text=True, check=False)
                if _MARK not in said.stdout:
                    raise RuntimeError(said.stdout + said.stderr)
                before, search = json.loads(said.stdout.partition(_MARK)[2].splitlines()[0])
                name, start = (
                    " ".join([f"{images:,} {suffix.upper()}s", *(f"with `{k}`" for k in keys)]),
                    before - began,
                )
                print(f"| {name} | {sizes} | {start:.1f} s | {search:.2f} s | {search / start:.1%} |", flush=True)


def _write(root: Path, suffix: str, count: int) -> int:
    """Different images of 32 by 32 pixels, in ten classes. Returns how many sizes their files have."""
    import numpy as np
    from PIL import Image

    random, sizes = np.random.default_rng(0), set()
    for label in range(10):
        (root / str(label)).mkdir(parents=True)
    for index in range(count):
        path = root / f"{index % 10}/{index}.{suffix}"
        pixels = random.integers(256, size=(8, 8, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
        Image.fromarray(pixels).save(path, compress_level=1)
        sizes.add(path.stat().st_size)
    return len(sizes)


def _time_the_search() -> None:
    from runner.assembly import assemble
    from runner.cli import main

    search = assemble.warn_of_leaks

    def timed(*arguments: object) -> None:
        before = time.time()
        search(*arguments)
        print(_MARK + json.dumps([before, time.time() - before]), file=sys.__stdout__, flush=True)

    assemble.warn_of_leaks = timed
    main([*sys.argv[1:], "trainer.max_steps=1", "trainer.val_batches=1"])


if __name__ == "__main__":
    _time_the_search()

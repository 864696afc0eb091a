"""The worst rank's peak memory for a transformer of 100M parameters, under DDP and FSDP. Linux only."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_COMMON = ["experiment=pretrain", "data.context=32", "data.val_tokens=128", "loader.batch_size=4", "optimizer.lr=1e-4"]
_COMMON += ["trainer.max_tokens=null", "trainer.max_steps=3", "checkpoint.every_steps=2", "lr_policy=constant"]
_COMMON += ["trainer.threads=1", "trainer.device=cpu", "loader.num_workers=0", "logger=none"]
_LARGE = ["model.width=768", "model.depth=14", "model.heads=12"]
_IDLE = ["model.width=8", "model.depth=1", "model.heads=1"]


def fsdp(_: int) -> None:
    """Anonymous memory, because the system may page out what is mapped from files, such as torch's own code."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, peaks = Path(scratch), {}
        text = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text(encoding="utf-8")
        documents = (json.dumps({"text": text[start : start + 200]}) for start in range(0, len(text), 200))
        (folder / "text.jsonl").write_text("\n".join(documents))
        print(
            "| | ranks | anonymous, MiB | resident, MiB | largest difference from DDP's weights |\n" + "|---" * 5 + "|"
        )
        for parallel, ranks in (("ddp", 2), ("fsdp", 2), ("fsdp", 4)):
            how, run = [f"trainer.parallel={parallel}", f"launcher.nproc={ranks}"], folder / f"{parallel}{ranks}"
            large, idle = _peaks(run, *how, *_LARGE), _peaks(folder / f"idle_{run.name}", *how, *_IDLE)
            peaks[run.name], resident = (own - base for own, base in zip(large, idle, strict=True))
            cells = (parallel.upper(), ranks, f"{peaks[run.name]:,.0f}", f"{resident:,.0f}")
            print("|", " | ".join(map(str, cells)), f"| {_difference(run, folder / 'ddp2'):.1e} |", flush=True)
    print(f"\nFSDP on 2 ranks takes {peaks['fsdp2'] / peaks['ddp2']:.2f} of DDP's memory.")
    print(f"FSDP on 4 ranks takes {peaks['fsdp4'] / peaks['fsdp2']:.2f} of that on 2.")


def _peaks(run: Path, *overrides: str) -> tuple[float, float]:
    """Of any one process of the command, in MiB: anonymous memory, read every 5 ms, and the kernel's resident peak."""
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "XDG_CACHE_HOME": str(run.parent / "cache")}
    arguments = [*_COMMON, *overrides, f"data.sources.a.files={run.parent}/text.jsonl", f"hydra.run.dir={run}"]
    anonymous = resident = 0
    command = [sys.executable, "-m", "runner", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
        while process.poll() is None:
            for own in _family(process.pid):
                with suppress(OSError, KeyError):  # It has just ended.
                    sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{own}/status").read_text()))
                    anonymous = max(anonymous, int(sizes["RssAnon"]) + int(sizes["RssShmem"]))
                    resident = max(resident, int(sizes["VmHWM"]))
            time.sleep(0.005)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return anonymous / 1024, resident / 1024


def _family(parent: int) -> list[int]:
    found = [parent]
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{parent}/task"):
            for child in Path(f"/proc/{parent}/task/{thread}/children").read_text().split():
                found += _family(int(child))
    return found


def _difference(run: Path, other: Path) -> float:
    from safetensors.numpy import load_file

    own, theirs = (load_file(folder / "model.safetensors") for folder in (run, other))
    return max(float(abs(own[name] - theirs[name]).max()) for name in theirs)

"""Checks the settings of a user's own elastic `torchrun --nnodes 1:4` at the start, before a node joins or leaves."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from runner.config.settings import Settings
from runner.launch.rendezvous import UNSHARED_STORE
from runner.parallel.hardware import check_ranks


def check_outside_range(settings: Settings, per_node: int) -> None:
    if most := _most_nodes():
        check_ranks(settings, per_node, per_node * most)
        advice = []
        if os.environ.get(UNSHARED_STORE) != "1":
            advice.append(f"a node that joins later hangs unless every torchrun has {UNSHARED_STORE}=1")
        if os.environ.get("TORCHELASTIC_MAX_RESTARTS") == "0":
            advice.append("a node that leaves ends the run unless every torchrun has --max-restarts")
        if advice and os.environ.get("LOCAL_RANK") == "0":
            print(f"Warning: {', and '.join(advice)}.", file=sys.stderr)


def _most_nodes() -> int | None:
    """The upper end of torchrun's `--nnodes`. Ranks are not told it, but Linux shows the parent's command line."""
    words = f"--nnodes={os.environ.get('PET_NNODES', '')}"
    with suppress(OSError):
        words += " " + Path(f"/proc/{os.getppid()}/cmdline").read_text(errors="replace").replace("\0", " ")
    ends = re.search(r"--nnodes[= ](\d+):(\d+)", words)
    return int(ends[2]) if ends and ends[1] != ends[2] else None

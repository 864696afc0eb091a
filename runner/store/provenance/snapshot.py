"""Gathering a copy: the user's modules and config, the git state and the installed versions."""

import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from runner.errors import listed
from runner.store.provenance.copies import MANIFEST, Manifest, digest, name_of, place_of, read
from runner.store.provenance.own import files_under, is_own
from runner.store.provenance.usage import Used
from runner.store.record import Git
from runner.store.redaction import MASK, redact, says_secret, written_secrets

log = logging.getLogger(__name__)
FILE_BYTES, ALL_BYTES, MOST_FILES = 2**20, 10 * 2**20, 1_000
_FULL = f"the copy is limited to {MOST_FILES:,} files and {ALL_BYTES >> 20} MiB"


def snapshot(
    home: str, used: Mapping[str, Used], config_dirs: Iterable[str], secrets: Iterable[str]
) -> dict[str, bytes]:
    """The files of a copy, by their places in it. What the run uses comes first, so the limits cut the rest."""
    in_environment = [value for name, value in os.environ.items() if says_secret(name, True) and len(value) >= 16]
    hidden = dict.fromkeys([*secrets, *in_environment], MASK)
    manifest: Manifest = {"files": {}, "left_out": {}, "git": None}
    files, left_out, unsearched, room = dict[str, bytes](), manifest["left_out"], list[str](), ALL_BYTES
    for path in _candidates(home, used, config_dirs, unsearched):
        if (name := name_of(path, home)) in manifest["files"] or name in left_out:
            continue
        if len(files) == MOST_FILES or room <= 0:
            left_out[name if path in used else "all further files"] = _FULL
            if path not in used:
                break
            continue
        is_large = path not in used and os.path.exists(path) and os.path.getsize(path) > FILE_BYTES
        source = used[path].source if path in used else b"" if is_large else read(path)
        text = (source or b"").decode(errors="surrogateescape")
        if source is None:
            left_out[name] = "it cannot be read"
        elif is_large or len(source) > FILE_BYTES:
            left_out[name] = f"it is over {FILE_BYTES >> 20} MiB"
        elif len(source) > room:
            left_out[name], room = _FULL, 0
        elif name.endswith(".py") and (written_secrets(text, quoted=True) or redact(text, hidden) != text):
            left_out[name] = "it holds a secret"  # With a mask in it, it would be other code.
        else:
            files[place_of(name)] = source if name.endswith(".py") else _masked(text, hidden, quoted=False)
            manifest["files"][name], room = digest(source), room - len(source)
    left_out |= {name_of(folder, home) + os.sep: "it was not searched to its end" for folder in unsearched[:100]}
    if left_out:
        shown = listed((f"{name} ({why})" for name, why in left_out.items()), most=4)
        level = logging.WARNING if any(name_of(path, home) in left_out for path in used) else logging.INFO
        log.log(
            level,
            "These files are not copied to the run's code/, so they are always read from their original place: "
            f"{shown}. {MANIFEST} lists them.",
        )
    manifest["git"], diff = _git_state(home, [name for name in manifest["files"] if not os.path.isabs(name)])
    if diff:
        parts = re.split(r"(?m)^(?=diff --git )", diff)
        files["git.diff"] = b"".join(_masked(part, hidden, quoted=".py\n" in part.partition("@@")[0]) for part in parts)
    return files | {"packages.txt": _packages().encode(), MANIFEST: json.dumps(manifest, indent=1).encode()}


def git(directory: str, *arguments: str) -> str | None:
    """The answer of a git command, if there is git and a repository."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", directory, *arguments]
    try:
        result = subprocess.run(command, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.decode(errors="surrogateescape") if result.returncode == 0 else None


def _candidates(
    home: str, used: Mapping[str, Used], config_dirs: Iterable[str], unsearched: list[str]
) -> Iterator[str]:
    yield from sorted(used)
    script = os.path.realpath(getattr(sys.modules["__main__"], "__file__", None) or "")
    if script.endswith(".py") and is_own(script):
        yield script
    for folder in config_dirs:
        yield from files_under(os.path.realpath(folder), (".yaml", ".yml"), unsearched)
    # A package may import its other modules by a computed name.
    packages = [os.path.dirname(p) for p, file in used.items() if p.endswith("__init__.py") and "." not in file.module]
    for folder in (*sorted(packages), os.path.realpath(home)):
        yield from files_under(folder, (".py",), unsearched)


def _masked(text: str, hidden: Mapping[str, str], quoted: bool) -> bytes:
    lines = redact(text, hidden).splitlines(keepends=True)
    for number, line in enumerate(lines):
        for value in set(written_secrets(line, quoted)) - {"null", "true", "false", "auto", "???"}:
            lines[number] = lines[number].replace(value, MASK)
    return "".join(lines).encode(errors="surrogateescape")


def _git_state(home: str, names: list[str]) -> tuple[Git | None, str]:
    """The git state and the diff of the copied files only. Other files may be data, or hold secrets."""
    if not (head := git(home, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")):
        return None, ""
    commit, branch = head.split()
    # Unlike `git diff`, this never rewrites the index.
    diff = (names and git(home, "diff-index", "--patch", "--relative", "HEAD", "--", *names)) or ""
    tracked = ((names and git(home, "ls-files", "-z", "--", *names)) or "").split("\0")
    untracked = sorted(set(names) - set(tracked))
    return {"commit": commit, "branch": branch, "dirty": bool(diff or untracked), "untracked": untracked}, diff


def _packages() -> str:
    """Installed packages and versions, from their folders' names. Parsing their metadata would delay each run."""
    versions: dict[str, str] = {}
    for entry in sys.path:
        for info in () if is_own(os.path.realpath(entry)) else Path(entry).glob("*-*.*-info"):
            name, version, *_ = info.stem.split("-")
            versions.setdefault(name.lower(), version)
    return "".join(f"{name}=={version}\n" for name, version in sorted(versions.items()))

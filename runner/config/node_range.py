"""YAML reads `nnodes: 1:4` as 64, a number in base 60. Only the file's text tells that from 64 nodes."""

import re
from pathlib import Path

from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

_RANGE = re.compile(r"^[^#\n]*\bnnodes[\"']?\s*:\s+(\d+):(\d+)\b", re.MULTILINE)


def keep_node_range(file: ConfigResult, name: str) -> None:
    if not isinstance(file.config, DictConfig) or "launcher" not in file.config.keys():  # noqa: SIM118
        return
    launcher = OmegaConf.to_container(file.config)["launcher"]  # type: ignore[index, call-overload]
    nodes = launcher.get("nnodes") if isinstance(launcher, dict) else None
    path = Path(file.path.removeprefix("file://"), name.removesuffix(".yaml") + ".yaml")
    if isinstance(nodes, int) and nodes >= 60 and path.is_file():
        for fewest, most in _RANGE.findall(path.read_text(encoding="utf-8")):
            if 60 * int(fewest) + int(most) == nodes:
                file.config.launcher.nnodes = f"{fewest}:{most}"

"""`OmegaConf.to_yaml` for many configs that are nearly the same. Internal."""

import re
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf._utils import get_omega_conf_dumper

_SHORT_KEY = re.compile(r"[\w./@-]{1,100}")  # YAML gives any other more than one line.


class YamlWriter:
    """A block of YAML depends only on its value and the keys above it, so each is written once."""

    def __init__(self) -> None:
        self.blocks: dict[tuple[tuple[str, ...], str], str] = {}

    def __call__(self, config: Any) -> str:
        content = OmegaConf.to_container(config, enum_to_str=True)
        text = self._block((), content)
        return _dump(content) if "!!python" in text else text  # Objects may be aliases of those in other blocks.

    def _block(self, path: tuple[str, ...], value: Any) -> str:
        """The line of the last key in `path`, and all below it."""
        if (key := (path, repr(value))) not in self.blocks:
            if isinstance(value, dict) and value and all(type(k) is str and _SHORT_KEY.fullmatch(k) for k in value):
                heading = self._block(path, {}).removesuffix(" {}\n") + "\n" if path else ""
                self.blocks[key] = heading + "".join(self._block((*path, k), v) for k, v in value.items())
            else:
                for name in reversed(path):
                    value = {name: value}
                self.blocks[key] = _dump(value).split("\n", max(len(path) - 1, 0))[-1]
        return self.blocks[key]


def _dump(content: Any) -> str:
    return yaml.dump(
        content, default_flow_style=False, allow_unicode=True, sort_keys=False, Dumper=get_omega_conf_dumper()
    )

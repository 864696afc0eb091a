"""Files that are laid over the built-in config: a project's runner.yaml, and one that `--config-path` gives."""

import copy
from dataclasses import replace

from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault, ResultDefault
from hydra.errors import ConfigCompositionException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from runner.config.composition.sources import BUILT_IN, Files, Sources, without
from runner.config.settings import COMPONENTS, SECTIONS
from runner.config.tree import ABSENT, select

_TARGETS = {"data": "data.train._target_"} | {group: f"{group}._target_" for group in COMPONENTS}
_SEARCH_PATH = "hydra.searchpath"

# Files are merged in the order of their ranks: the built-in ones, each layer, the command line's options.
# The second number places an option before or after the keys of the layer that chose it.
Rank = tuple[int, int]


class LayeredFiles(Files):
    """Presents each layer to Hydra as a file that the built-in config includes, with its options as overrides."""

    def __init__(self, sources: Sources, layers: list[str], typed: set[str]) -> None:
        super().__init__(sources)
        self.layers = layers
        self.typed = typed  # the keys of the command line that may be groups

    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path == BUILT_IN:
            return self._root()
        return self._layer(config_path) if config_path in self.layers else super().load_config(config_path)

    def ranks(self, entries: list[ResultDefault]) -> dict[str, Rank]:
        """The rank of each merged file by its path, and under "<group>/" that of each group whose option is chosen."""
        ranks: dict[str, Rank] = {}
        for number, layer in enumerate(self.layers, 1):
            place = -1
            for entry in [*self._replaced(layer), *self._listed(layer)]:
                place = 1 if entry.is_self() else place
                if isinstance(entry, GroupDefault):
                    ranks[_group(entry)] = (number, -1 if entry.override else place)
        ranks |= {group: (len(self.layers) + 1, 0) for group in self.typed if self.group_exists(group)}
        parents = {str(entry.config_path): str(entry.parent) for entry in entries}

        def rank(path: str) -> Rank:
            if path in self.layers:
                return self.layers.index(path) + 1, 0
            if path not in parents or path.startswith("hydra/"):
                return 0, 0
            return max(ranks.get(path.rpartition("/")[0], (0, 0)), rank(parents[path]))

        for path in parents.keys() - {*self.layers, BUILT_IN}:  # An experiment's options share its rank.
            for entry in self._read(path).defaults_list or []:
                if isinstance(entry, GroupDefault) and entry.override:
                    ranks[_group(entry)] = max(ranks.get(_group(entry), (0, 0)), rank(path))
        groups = {group: value for group, value in ranks.items() if not group.startswith("hydra/")}
        return {f"{group}/": value for group, value in groups.items()} | {path: rank(path) for path in parents}

    def _read(self, path: str) -> ConfigResult:
        found = super().load_config(path)
        assert found is not None
        return found

    def _listed(self, layer: str) -> list[InputDefault]:
        file = self._read(layer)
        if not OmegaConf.is_dict(file.config):
            raise ConfigCompositionException(f"{layer}.yaml holds a list. Write keys with their values.")
        listed = file.defaults_list or []
        return [entry for entry in listed if getattr(entry, "path", None) not in ("config", "/config")]

    def _replaced(self, layer: str) -> list[GroupDefault]:
        """Turn off the default option of each group whose `_target_` the layer sets: its arguments would not fit."""
        chosen, keys = set(map(_group, self._listed(layer))), OmegaConf.to_container(self._read(layer).config)
        own = [group for group, key in _TARGETS.items() if group not in chosen and select(keys, key) is not ABSENT]
        return [GroupDefault(group=group, value=None, override=True) for group in own]

    def _layer(self, layer: str) -> ConfigResult:
        built_in = set(map(_group, self._read(BUILT_IN).defaults_list or []))
        entries = copy.deepcopy([*self._listed(layer), *self._replaced(layer)])
        for entry in entries:
            if isinstance(entry, GroupDefault) and (_group(entry) in built_in or _group(entry).startswith("hydra/")):
                entry.override = True
        entries.sort(key=lambda entry: entry.is_override())
        return without(replace(self._read(layer), defaults_list=entries), [_SEARCH_PATH])

    def _root(self) -> ConfigResult:
        root = self._read(BUILT_IN)
        listed = root.defaults_list or []
        chosen = [set(map(_group, self._listed(layer))) for layer in self.layers]
        # Of two overrides Hydra takes the later one, so an experiment stands just before whatever chose it.
        place = max((n for n, groups in enumerate([*chosen, self.typed]) if "experiment" in groups), default=0)
        tail: list[InputDefault] = [ConfigDefault(path=layer) for layer in self.layers]
        tail[place:place] = [entry for entry in listed if _group(entry) == "experiment"]
        tail += [entry for entry in listed if entry.is_override() and not any(_group(entry) in c for c in chosen)]
        head = [entry for entry in listed if not entry.is_override() and _group(entry) != "experiment"]
        config = root.config
        for layer in self.layers:  # Hydra reads this key from the root alone.
            if (paths := select(OmegaConf.to_container(self._read(layer).config), _SEARCH_PATH)) is not ABSENT:
                config = OmegaConf.merge(config, {"hydra": {"searchpath": paths}})
        return replace(root, config=config, defaults_list=head + tail)


def outranked(file: ConfigResult, rank: Rank, ranks: dict[str, Rank]) -> ConfigResult:
    """A layer's file without its keys for any group whose option was chosen later, since they were for another."""
    later = [key[:-1] for key, other in ranks.items() if key.endswith("/") and 0 < rank[0] < other[0]]
    keys = [group.replace("/", ".") for group in later if group != "loader"]
    if "loader" in later:  # The batch size and its like do not belong to one option.
        loader = select(OmegaConf.to_container(file.config), "loader", None) or ()
        keys += [f"loader.{key}" for key in loader if key not in SECTIONS["loader"]]
    return without(file, keys)


def _group(entry: InputDefault) -> str:
    if not isinstance(entry, GroupDefault):
        return ""
    return str(entry.group).lstrip("/") + (f"@{entry.package}" if entry.package else "")

"""Finding and reading config files, and hiding the parts of the built-in ones whose names the user owns."""

import copy
import pickle
import re
from dataclasses import replace
from pathlib import Path

from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf

from runner.config.options import CONF, is_newer
from runner.config.settings import NEW_GROUPS
from runner.config.tree import ABSENT, select

BUILT_IN = "built-in config"  # CONF's config.yaml, also where the user has a file of that name
PROJECT_FILE = "runner"
_NODE_RANGE = re.compile(r"^[^#\n]*\bnnodes[\"']?\s*:\s+(\d+):(\d+)\b", re.MULTILINE)
_PARSED: dict[tuple[str, str, bytes], bytes] = {}


def project_conf(home: str) -> Path | None:
    conf = Path(home, "conf").absolute()
    return conf if (conf / f"{PROJECT_FILE}.yaml").is_file() else None


class Sources(ConfigRepository):
    """The folders on the search path. It decides which file wins where several have one name."""

    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path != BUILT_IN:
            found = self._parsed(config_path)
            if found and found.path.startswith("file://"):  # Hydra misses a `# @package` line after a BOM.
                file = Path(found.path.removeprefix("file://"), ConfigSource._normalize_file_name(config_path))
                found.header = ConfigSource._get_header_dict(file.read_text(encoding="utf-8-sig"))
            return found
        ours = copy.copy(self)
        ours.sources = [source for source in self.sources if Path(source.path) == CONF]
        return ours.load_config("config")

    def _parsed(self, config_path: str) -> ConfigResult | None:
        """The built-in files are parsed once in a process, which may compose many times."""
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is None or Path(source.path) != CONF:
            return super().load_config(config_path)
        key = (config_path, source.provider, (CONF / ConfigSource._normalize_file_name(config_path)).read_bytes())
        if key not in _PARSED:
            _PARSED[key] = pickle.dumps(super().load_config(config_path))
        return pickle.loads(_PARSED[key])

    def config_exists(self, config_path: str) -> bool:
        return config_path == BUILT_IN or super().config_exists(config_path)

    def _find_object_source(self, config_path: str, object_type: ObjectType | None) -> ConfigSource | None:
        if object_type == ObjectType.CONFIG and is_newer(config_path):
            # A user's option wins over a built-in one that is newer than the first release.
            found = [source for source in self.sources if source.is_config(config_path)]
            return min(found, key=lambda source: Path(source.path) == CONF, default=None)
        if object_type == ObjectType.CONFIG and config_path.removesuffix(".yaml") == "config":
            return next((s for s in self.sources if s.provider != "project" and s.is_config(config_path)), None)
        return super()._find_object_source(config_path, object_type)


class Files(CachingConfigRepository):
    """The files of one composition."""

    def __init__(self, sources: Sources) -> None:
        super().__init__(sources)
        self.hidden: set[str] = set()  # the names that the user owns, which are taken out of the built-in files
        self.unlisted: set[str] = set()  # the groups that the user's defaults list has, so that ours must not

    def group_exists(self, config_path: str) -> bool:
        if config_path in self.hidden:
            return any(source.is_group(config_path) and Path(source.path) != CONF for source in self.get_sources())
        return super().group_exists(config_path)

    def is_ours(self, path: str) -> bool:
        """Whether this is a built-in file that defines `NAMES`. Other files in a checkout's conf/ may be the user's."""
        found = super().load_config(path)
        brings_names = path in ("config", "config.yaml", BUILT_IN) or path.partition("/")[0] in NEW_GROUPS
        return brings_names and found is not None and found.path == f"file://{CONF}"

    def load_config(self, config_path: str) -> ConfigResult | None:
        found = super().load_config(config_path)
        if found is None or not self.is_ours(config_path):
            return found
        left_out = self.hidden | self.unlisted
        listed = [entry for entry in found.defaults_list or [] if getattr(entry, "group", None) not in left_out]
        return without(replace(found, defaults_list=listed), sorted(self.hidden))


def without(file: ConfigResult, keys: list[str]) -> ConfigResult:
    written = OmegaConf.to_container(file.config) if keys else {}
    if not (keys := [key for key in keys if select(written, key) is not ABSENT]):
        return file
    config = copy.deepcopy(file.config)
    for key in keys:
        parent, _, name = key.rpartition(".")
        if (node := OmegaConf.select(config, parent)) is not None:
            del node[name]
    return replace(file, config=config)


def keep_node_range(file: ConfigResult, name: str) -> None:
    """YAML reads `nnodes: 1:4` as 64, a number in base 60. Only the file's text tells that from 64 nodes."""
    if not isinstance(file.config, DictConfig) or "launcher" not in file.config.keys():  # noqa: SIM118
        return
    nodes = select(OmegaConf.to_container(file.config), "launcher.nnodes")
    path = Path(file.path.removeprefix("file://"), name.removesuffix(".yaml") + ".yaml")
    if isinstance(nodes, int) and nodes >= 60 and path.is_file():
        for fewest, most in _NODE_RANGE.findall(path.read_text(encoding="utf-8")):
            if 60 * int(fewest) + int(most) == nodes:
                file.config.launcher.nnodes = f"{fewest}:{most}"

"""Hydra's config loader, which here leaves users the new names that they already had."""

from dataclasses import dataclass, replace
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, IConfigRepository
from hydra._internal.defaults_list import DefaultsList, Overrides, _create_defaults_list
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.errors import ConfigCompositionException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner.config.checks import fits
from runner.config.names import NAMES, OWN, interpolated, is_new_key, marked, name_of
from runner.config.sources import NEW_GROUPS, Files, Sources
from runner.config.tree import flatten, under
from runner.errors import suggestion


class Loader(ConfigLoaderImpl):
    """Every composition comes through here: a run's, `--cfg`'s, and each job's under any launcher."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.repository: Sources = Sources(search_path)

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        composition = _Composition(self, config_name, overrides)
        config = composition.load_configuration(config_name, overrides, run_mode, from_shell, validate_sweep_overrides)
        if composition.own:
            with open_dict(config):
                config.pop(OWN, None)
                if own := marked(OmegaConf.to_container(config), composition.own).get(OWN):  # type: ignore[arg-type]
                    config[OWN] = own
        return config

    def compute_defaults_list(self, config_name: str | None, overrides: list[str], run_mode: RunMode) -> DefaultsList:
        return _Composition(self, config_name, overrides).compute_defaults_list(config_name, overrides, run_mode)


@dataclass
class _Survey:
    """What the config would be made of if runner had no new names."""

    written: list[tuple[str, Any]]  # the unresolved leaves of every file but ours
    groups: set[str]  # those that a defaults list or a "+" brings in
    has_defaults: bool  # whether the built-in config.yaml is among the files


class _Composition(ConfigLoaderImpl):
    """Hydra's own steps, on files and overrides that are prepared for one command line."""

    def __init__(self, loader: Loader, name: str | None, overrides: list[str]) -> None:
        self.config_search_path, self.repository = loader.config_search_path, loader.repository
        self.name, self.typed = name, OverridesParser.create().parse_overrides(overrides)
        self.ensure_main_config_source_available()
        self._open_files()
        self.survey = self._survey()
        self.on_trial = False
        self.own = self._own_names()

    def _open_files(self) -> None:
        self.files = Files(self.repository)  # type: ignore[arg-type]
        self._process_config_searchpath(self.name, self.typed, self.files)

    def _survey(self) -> _Survey:
        self.files.hidden = set(NEW_GROUPS)
        try:
            chosen = Overrides(self.files, [o for o in self.typed if not self._turns_off(o)])
            entries, _ = _create_defaults_list(self.files, self.name, chosen, prepend_hydra=True, skip_missing=True)
        except ValueError as error:  # Hydra's answer to `model=3`, or to a malformed defaults list.
            raise ConfigCompositionException(str(error)) from None
        written: list[tuple[str, Any]] = []
        paths = [str(entry.config_path) for entry in entries]
        for path, entry in zip(paths, entries, strict=True):
            if not (path.startswith("hydra/") or self.files.is_ours(path)):
                file = self.files.load_config(path)
                assert file is not None
                written += flatten(OmegaConf.to_container(file.config), entry.package or "", lists=True).items()
        has_defaults = any(self.files.is_ours(path) and "/" not in path for path in paths)
        return _Survey(written, set(chosen.known_choices), has_defaults)

    def _own_names(self) -> set[str]:
        """Those that the user has defined, and either interpolates or gives a form that is not ours."""
        written, added, plain = list(self.survey.written), [], []
        given = [o for o in self.typed if not (o.is_delete() or o.is_sweep_override())]
        values = [(o, leaf) for o in given for leaf in flatten(o.value(), o.key_or_group, lists=True).items()]
        read = interpolated([*written, *(leaf for _, leaf in values)])
        for override, (key, _) in values:
            if override.type == OverrideType.CHANGE and name_of(override.key_or_group):
                plain.append(key)
            elif key in read or not self._chooses(override):
                added.append(key)
        defined = {name for key in [*dict(written), *added] if (name := name_of(key))}
        maybe_absent = interpolated([*written, *(leaf for _, leaf in values)], optional=True)
        own = defined & read | maybe_absent - {name_of(key) for key in plain}
        own |= {value for key, value in written if under(key, OWN) and value in NAMES}
        if doubtful := defined - own:
            self.own, self.on_trial = own | doubtful, True
            trial = self.load_configuration(self.name, [], RunMode.MULTIRUN, validate_sweep_overrides=False)
            own |= {name for name in doubtful if not _in_our_form(trial, name)}
            self.on_trial = False
            self._open_files()  # Merging has used up the first ones.
        return own

    def _chooses(self, override: Override) -> bool:
        group = override.key_or_group
        if group not in NEW_GROUPS or override.is_sweep_override() or not isinstance(override.value(), str):
            return False
        return self.files.config_exists(f"{group}/{override.value()}")

    def _turns_off(self, override: Override) -> bool:
        is_plain = override.type == OverrideType.CHANGE and not override.is_sweep_override()
        return is_plain and override.key_or_group in NEW_GROUPS and override.value() is None

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        appended = {o.key_or_group for o in self.typed if o.type != OverrideType.CHANGE and self._chooses(o)}
        self.files.hidden = self.own
        self.files.unlisted = (self.survey.groups | appended) & set(NEW_GROUPS)
        if self.on_trial:
            # What the user has defined is judged without an option that is chosen beside it.
            typed = [o for o in self.typed if not (self._chooses(o) and o.key_or_group not in self.survey.groups)]
            return [self._prepared(o) for o in typed if not self._turns_off(o)], self.files
        return [self._prepared(override) for override in self.typed], self.files

    def _prepared(self, override: Override) -> Override:
        """`override`, such that a new name takes it with or without a "+", whether or not the config has it yet."""
        key = override.key_or_group
        if override.is_delete() or override.is_sweep_override() or not is_new_key(key):
            return override
        if name_of(key) in self.own:
            is_plain_key = self.on_trial and not self.files.group_exists(key)
            return replace(override, type=OverrideType.FORCE_ADD) if is_plain_key else override
        if key not in NEW_GROUPS or isinstance(override.value(), dict):
            return replace(override, type=OverrideType.FORCE_ADD)
        if self._turns_off(override):
            return replace(override, type=OverrideType.DEL)
        if not (self._chooses(override) or isinstance(override.value(), list)):
            option = override.get_value_element_as_str()
            advice = suggestion(option, self.files.get_group_options(key))
            raise ConfigCompositionException(f'{key}: there is no option "{option}". {advice}')
        if override.is_force_add() or not (self.survey.has_defaults or key in self.survey.groups):
            return replace(override, type=OverrideType.ADD)
        return override

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
        def is_debug(entry: ResultDefault) -> bool:
            return str(entry.config_path).startswith("debug/") and self.files.is_ours(str(entry.config_path))

        return super()._compose_config_from_defaults_list(sorted(defaults, key=is_debug), repo)


def _in_our_form(config: DictConfig, name: str) -> bool:
    try:
        value = OmegaConf.select(config, name, default=NAMES[name].default, throw_on_missing=True)
    except OmegaConfBaseException:
        return False
    return fits(OmegaConf.to_container(value) if OmegaConf.is_config(value) else value, NAMES[name].form)

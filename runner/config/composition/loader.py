"""Hydra's config loader, extended to lay users' files over the built-in config and to find the names that users own."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import CachingConfigRepository, IConfigRepository
from hydra._internal.defaults_list import DefaultsList, Overrides, _create_defaults_list
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.errors import ConfigCompositionException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner.config.checks import fits
from runner.config.composition.layers import LayeredFiles, Rank, outranked
from runner.config.composition.sources import BUILT_IN, PROJECT_FILE, Files, Sources, keep_node_range
from runner.config.names import NAMES, OWN, interpolated, is_new_key, marked, name_of
from runner.config.settings import COMPONENTS, NEW_GROUPS, SECTIONS
from runner.config.tree import flatten, under
from runner.errors import suggestion

# Without one of these a config cannot run by itself.
_NEEDED = {*SECTIONS, *COMPONENTS, "data", "callbacks", "seed"} - NAMES.keys()


class ConfigLoader(ConfigLoaderImpl):
    """Every composition comes through here: a run's, `--cfg`'s, and each job's under any launcher."""

    def __init__(self, search_path: ConfigSearchPath, in_project: bool) -> None:
        super().__init__(search_path)
        self.repository: Sources = Sources(search_path)
        self.in_project = in_project
        self._reusable: list[_Composition] | None = None

    @contextmanager
    def reusing(self) -> Iterator[None]:
        """Inside, command lines that differ only in values have their files read and merged once."""
        self._reusable = []
        try:
            yield
        finally:
            self._reusable = None

    def _composition(self, name: str | None, overrides: list[str]) -> "_Composition":
        typed = OverridesParser.create().parse_overrides(overrides)
        if found := next((kept for kept in self._reusable or () if kept.can_compose(name, typed)), None):
            found.set_overrides(typed)
            return found
        composition = _Composition(self, name, typed, is_reused=self._reusable is not None)
        if self._reusable is not None:
            self._reusable.append(composition)
        return composition

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        composition = self._composition(config_name, overrides)
        config = composition.compose(run_mode, from_shell, validate_sweep_overrides)
        config.hydra.job.config_name = config_name
        if composition.own:
            with open_dict(config):
                config.pop(OWN, None)
                if own := marked(OmegaConf.to_container(config), composition.own).get(OWN):  # type: ignore[arg-type]
                    config[OWN] = own
        return config

    def compute_defaults_list(self, config_name: str | None, overrides: list[str], run_mode: RunMode) -> DefaultsList:
        composition = self._composition(config_name, overrides)
        return composition.compute_defaults_list(composition.root, [], run_mode)


@dataclass
class _Survey:
    """What the user's files define, read as if runner had none of `NAMES`."""

    written: list[tuple[str, Any]]  # the unresolved leaves of every file but ours
    groups: set[str]  # those that a defaults list or a "+" brings in
    has_defaults: bool  # whether the built-in config.yaml is among the files
    overridden: set[str]  # the groups for which an option replaces the default


class _Composition(ConfigLoaderImpl):
    """Composes one command line by Hydra's own steps, from files and overrides that this class prepares."""

    def __init__(self, loader: ConfigLoader, name: str | None, typed: list[Override], is_reused: bool) -> None:
        self.config_search_path, self.repository = loader.config_search_path, loader.repository
        self.sources, self.typed = loader.repository, typed
        self.name, self.is_reused = name, is_reused
        self.merged: dict[tuple[object, ...], bytes] = {}  # pickled, which is the quickest way to copy a config
        self.first: tuple[list[Override], set[str], bytes] | None = None  # a job's overrides, own names and config
        self.ensure_main_config_source_available()
        self.layers: list[str] = []
        self.ranks: dict[str, Rank] = {}
        self.root, self.is_probing = name, False
        self._open_files()
        given = [] if name is None or self.files.is_ours(name) else [name.removesuffix(".yaml")]
        project = [PROJECT_FILE] if name and loader.in_project else []
        if (project or given) and not (given and self._is_complete()):
            self.root, self.layers = BUILT_IN, list(dict.fromkeys(project + given))
            self._open_files()
        self.survey = self._survey()
        self.own = self._own_names()

    def compose(self, run_mode: RunMode, from_shell: bool, validate: bool) -> DictConfig:
        is_job = self.is_reused and run_mode == RunMode.RUN
        if is_job and self.first and self.first[1] == self.own:
            changed = [new for old, new in zip(self.first[0], self.typed, strict=True) if old != new]
            keys = {override.key_or_group for override in changed}
            if all(
                _is_independent(o, line) for line in (self.first[0], self.typed) for o in line if o.key_or_group in keys
            ):
                return self._with_values(pickle.loads(self.first[2]), changed)
        config = self.load_configuration(self.root, [], run_mode, from_shell, validate)
        if is_job and not self.first:
            with suppress(pickle.PicklingError, AttributeError):
                self.first = self.typed, self.own, pickle.dumps(config)
        return config

    def _with_values(self, config: DictConfig, changed: list[Override]) -> DictConfig:
        """Turn the first job's config into this job's. That is much faster than composing it again."""
        self._apply_overrides_to_config([replace(o, type=OverrideType.CHANGE) for o in changed], config)
        own, style = [o for o in self.typed if not o.is_hydra_override()], config.hydra.job.config.override_dirname
        config.hydra.overrides.task = [override.input_line for override in own]
        config.hydra.job.override_dirname = get_overrides_dirname(own, style.exclude_keys, style.item_sep, style.kv_sep)
        return config

    def can_compose(self, name: str | None, typed: list[Override]) -> bool:
        """Whether this composition can be reused: that command line has the same files and keys, with other values."""

        def is_alike(ours: Override, theirs: Override) -> bool:
            if ours.input_line == theirs.input_line:
                return True
            forms = {(o.type, o.get_key_element(), o.is_sweep_override() or _may_choose(o)) for o in (ours, theirs)}
            key = ours.key_or_group
            return len(forms) == 1 and not (
                ours.is_hydra_override() or key in NEW_GROUPS or self.files.delegate.group_exists(key)
            )

        return name == self.name and len(typed) == len(self.typed) and all(map(is_alike, self.typed, typed))

    def set_overrides(self, typed: list[Override]) -> None:
        self.typed = typed
        if self.files_are_spent:
            self._open_files()
        self.own = self._own_names()

    def _open_files(self) -> None:
        self.files_are_spent = False
        chosen = {o.get_key_element().lstrip("+~") for o in self.typed if _may_choose(o)}
        self.files = LayeredFiles(self.sources, self.layers, chosen) if self.layers else Files(self.sources)
        self._process_config_searchpath(self.root, self.typed, self.files)

    def _is_complete(self) -> bool:
        """Whether the user's config is whole as it is. The built-in keys would only get in its way."""
        with warnings.catch_warnings(action="ignore"):  # Composing repeats the warnings that apply.
            survey = self._survey()
        keys = [*dict(survey.written), *survey.groups, *(o.key_or_group for o in self.typed)]
        return survey.has_defaults or {key.partition(".")[0] for key in keys} >= _NEEDED

    def _survey(self) -> _Survey:
        self.files.hidden = set(NEW_GROUPS)
        try:
            chosen = Overrides(self.files, [o for o in self.typed if not self._turns_off(o)])
            entries, _ = _create_defaults_list(self.files, self.root, chosen, prepend_hydra=True, skip_missing=True)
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
        return _Survey(written, set(chosen.known_choices), has_defaults, set(chosen.override_choices))

    def _own_names(self) -> set[str]:
        """The `NAMES` that the user owns: those that they define, and then interpolate or give a type unlike ours."""
        typed = [o for o in self.typed if not (o.is_delete() or o.is_sweep_override())]
        values = [leaf for o in typed for leaf in flatten(o.value(), o.key_or_group, lists=True).items()]
        read = interpolated(self.survey.written + values)
        keys, changed = list(dict(self.survey.written)), set()
        for override in typed:
            if override.type == OverrideType.CHANGE and (name := name_of(override.key_or_group)):
                changed.add(name)
            elif override.key_or_group in read or not self._chooses_option(override):
                keys += flatten(override.value(), override.key_or_group)
        defined = {name for key in keys if (name := name_of(key))}
        # `${oc.select:name,fallback}` must go on giving its fallback.
        own = (defined & read) | (interpolated(self.survey.written + values, optional=True) - changed)
        own |= {value for key, value in self.survey.written if under(key, OWN) and value in NAMES}
        # Keys beside a chosen component are its arguments.
        chosen = self.survey.overridden | {o.key_or_group for o in self.typed if self._chooses_option(o)}
        chosen = {g for g in chosen.intersection(NEW_GROUPS) - self.survey.groups if "_target_" in NAMES[g].default}
        if undecided := defined - own - chosen.difference(keys):
            self.own, self.is_probing = own | undecided, True
            trial = self.load_configuration(self.root, [], RunMode.MULTIRUN, validate_sweep_overrides=False)
            own |= {name for name in undecided if not _has_builtin_type(trial, name)}
            self.is_probing = False
            if self.files_are_spent:
                self._open_files()
        return own

    def _chooses_option(self, override: Override) -> bool:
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
        appended = {o.key_or_group for o in self.typed if o.type != OverrideType.CHANGE and self._chooses_option(o)}
        self.files.hidden = self.own
        self.files.unlisted = (self.survey.groups | appended) & set(NEW_GROUPS)
        if self.is_probing:
            # To see the user's own definition, leave out any built-in option of that name, with its arguments.
            theirs = {group for group in self.survey.groups if self.files.group_exists(group)}
            typed = [o for o in self.typed if o.key_or_group in theirs or not self._chooses_option(o)]
            gone = {o.key_or_group for o in self.typed if self._chooses_option(o)} - theirs - self.own
            typed = [o for o in typed if not under(o.key_or_group, *gone)]
            return [self._prepared(o) for o in typed if not self._turns_off(o)], self.files
        return [self._prepared(override) for override in self.typed], self.files

    def _prepared(self, override: Override) -> Override:
        """Adjust `override` so that one of `NAMES` can be set with or without a "+"."""
        key = override.key_or_group
        if override.is_delete() or override.is_sweep_override() or not is_new_key(key):
            return override
        if name_of(key) in self.own:
            is_plain_key = self.is_probing and not self.files.group_exists(key)
            return replace(override, type=OverrideType.FORCE_ADD) if is_plain_key else override
        if key not in NEW_GROUPS or isinstance(override.value(), dict):
            return replace(override, type=OverrideType.FORCE_ADD)
        if self._turns_off(override):
            return replace(override, type=OverrideType.DEL)
        if not (self._chooses_option(override) or isinstance(override.value(), list)):
            option = override.get_value_element_as_str()
            advice = suggestion(option, self.files.get_group_options(key))
            raise ConfigCompositionException(f'{key}: there is no option "{option}". {advice}')
        if override.is_force_add() or not (self.survey.has_defaults or key in self.survey.groups):
            return replace(override, type=OverrideType.ADD)
        return override

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
        def is_debug(entry: ResultDefault) -> bool:
            path = str(entry.config_path)
            return path.startswith("debug/") and (self.files.is_ours(path) or "debug" not in self.survey.groups)

        key = (frozenset(self.own), self.is_probing, *((entry.config_path, entry.package) for entry in defaults))
        if key in self.merged:
            return pickle.loads(self.merged[key])
        self.ranks = self.files.ranks(defaults) if isinstance(self.files, LayeredFiles) else {}
        ordered = sorted(defaults, key=lambda entry: (is_debug(entry), self.ranks.get(str(entry.config_path), (0, 0))))
        self.files_are_spent = True  # Merging moves the nodes out of the files, which must then be read again.
        config = super()._compose_config_from_defaults_list(ordered, repo)
        if self.is_reused:
            with suppress(pickle.PicklingError, AttributeError):  # A schema that a function defines is merged anew.
                self.merged[key] = pickle.dumps(config)
        return config

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        file = super()._load_single_config(default, repo)
        keep_node_range(file, str(default.config_path))
        return outranked(file, self.ranks[str(default.config_path)], self.ranks) if self.ranks else file


def _is_independent(override: Override, line: list[Override]) -> bool:
    """Whether `override` sets a plain value that no other override of its command line touches."""
    if override.is_delete() or override.is_sweep_override():
        return False
    key, value = override.key_or_group, override.value()
    others = (o.key_or_group for o in line if o is not override)
    is_plain = isinstance(value, int | float) or (isinstance(value, str) and "${" not in value and value != "???")
    return is_plain and not any(under(key, other) or under(other, key) for other in others)


def _may_choose(override: Override) -> bool:
    return override.is_sweep_override() or not isinstance(override.value(), dict)


def _has_builtin_type(config: DictConfig, name: str) -> bool:
    try:
        value = OmegaConf.select(config, name, default=NAMES[name].default, throw_on_missing=True)
        if name == "frozen" and isinstance(value, DictConfig):  # An entry may be a link, such as `${model}`.
            value = {k: OmegaConf.to_container(v) if OmegaConf.is_config(v) else v for k, v in value.items()}
    except OmegaConfBaseException:
        return False
    return fits(OmegaConf.to_container(value) if OmegaConf.is_config(value) else value, NAMES[name].type)

"""The options that users' code has changed in an optimizer's groups, and the groups that it has added."""

import copy
import logging
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from runner.errors import RunError
from runner.optim.hidden_state import HiddenState, is_plain_value
from runner.optim.lr_multiplier import ParameterGroup
from runner.optim.optimizer import OptimizerState, parameters_of

if TYPE_CHECKING:
    from runner.optim.schedule import Rates

log = logging.getLogger(__name__)
Options = dict[str, Any]


class GroupEdits:
    """Each edit is saved with the value that it replaced, so a resume can tell where the config has changed."""

    def __init__(self, rates: "Rates", state: OptimizerState, model: nn.Module) -> None:
        self.rates, self.optimizer, self.optimizer_state = rates, rates.optimizer, state
        self.key = f"updates.{rates.name}.optimizer" if rates.name else "optimizer"
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        entries = self.optimizer.param_groups
        self.base_rate = float(next((entry["lr"] for entry in entries if entry.get("lr")), 1.0))
        self.sizes = [len(entry["params"]) for entry in entries]
        self.first = {group.name: options for group, _, options in self._each()}
        self.added: dict[str, Options] = {}  # by group: the options that it was given

    def follow(self) -> bool:
        """Give the groups that are new a place in the schedule. Returns whether there are any."""
        entries = self.optimizer.param_groups
        if (sizes := [len(entry["params"]) for entry in entries]) == self.sizes:
            return False
        if sizes[: len(self.sizes)] != self.sizes:
            raise RunError(
                f"{self.key}: your code has changed which parameters its groups have. To train more, call "
                "add_param_group. To train fewer, call requires_grad_(False)."
            )
        for entry in entries[len(self.sizes) :]:
            self._adopt(entry)
        return True

    def overwritten(self) -> list[tuple[str, object]]:
        """The values that the schedule sets before each step."""
        found: list[tuple[str, object]] = []
        for entry, group in zip(self.optimizer.param_groups, self.rates.groups, strict=False):
            found += [] if self.rates.set_by_policy else [("lr", copy.copy(entry.get("lr")))]
            found += [(option.path, option.get(entry)) for option in self.rates.options if option.applies_to(group)]
        return found

    def state(self) -> dict[str, Any]:
        changed = {}
        for group, _, options in self._each():
            first = self.first[group.name]
            if edits := {key: (first.get(key), value) for key, value in options.items() if value != first.get(key)}:
                changed[group.name] = edits
        added = [self.added[g.name] | {"params": g.names} for g in self.rates.groups if g.name in self.added]
        return {key: value for key, value in {"options": changed, "added": added}.items() if value}

    def unsaved(self) -> list[str]:
        """The options that are no longer plain values."""
        return [
            key
            for g, entry, options in self._each()
            for key in self.first[g.name].keys() & entry.keys() - options.keys()
        ]

    def restore(self, saved: dict[str, Any], keeps_own: bool) -> None:
        """Call it after `at_start`, which may have made some edits again. `keeps_own`: those win."""
        parameters = {name: parameter for parameter, name in self.names.items()}
        for entry in saved.get("added", ()):
            held = {self.names[parameter] for parameter in parameters_of(self.optimizer)}
            same = next((g for g in self.rates.groups if g.name in self.added and g.names == entry["params"]), None)
            if same and not keeps_own:
                same.ratio, self.added[same.name]["lr"] = entry["lr"] / self.base_rate, entry["lr"]
            elif missing := [parameters[name] for name in entry["params"] if name not in held]:
                self.optimizer.add_param_group(entry | {"params": missing})
                self.follow()
        if isinstance(self.optimizer_state, HiddenState):
            self.optimizer_state.load_added_groups()
        for group, entry, options in self._each():
            first, edits = self.first[group.name], saved.get("options", {}).get(group.name, {})
            for key in first | edits:
                replaced, value = edits.get(key, (first.get(key), first.get(key)))
                if replaced != first.get(key):
                    log.info(
                        f"{self.key}: {key} is now {first.get(key)}, which takes the place of the {value} that your "
                        f"code had set in the group {group.name}."
                    )
                elif value != options.get(key) and not (keeps_own and options.get(key) != first.get(key)):
                    entry[key] = value

    def _adopt(self, entry: Options) -> None:
        if not all(parameter in self.names for parameter in entry["params"]):
            raise RunError(
                f"{self.key}: your code has added a group with a tensor that was not a parameter of the model when the "
                "run began, so a resume could not make it again. Make it in the model's constructor."
            )
        name, defaults = f"added{len(self.added)}", self.optimizer.defaults
        given = {k: v for k, v in entry.items() if is_plain_value(v) and k != "params" and v != defaults.get(k)}
        self.added[name] = copy.deepcopy(given) | {"lr": float(entry["lr"])}
        self.added[name].pop("param_names", None)
        names = [self.names[parameter] for parameter in entry["params"]]
        group = ParameterGroup(name, float(entry["lr"]) / self.base_rate, given.get("weight_decay") != 0, names)
        self.rates.groups = [*self.rates.groups, group]
        self.sizes.append(len(names))
        self.first[name] = self._options(entry, group)
        log.info(
            f"{self.key} has a new group of {len(names)} parameters, such as {', '.join(names[:3])}. Its rate of "
            f"{float(entry['lr']):g} is a base rate, which lr_policy scales as it does the others."
        )

    def _each(self) -> list[tuple[ParameterGroup, Options, Options]]:
        pairs = zip(self.rates.groups, self.optimizer.param_groups, strict=True)
        return [(group, entry, self._options(entry, group)) for group, entry in pairs]

    def _options(self, entry: Options, group: ParameterGroup) -> Options:
        """A copy of those that neither the schedule sets nor the optimizer's state holds."""
        options = {
            key: copy.deepcopy(value)
            for key, value in entry.items()
            if key not in ("params", "param_names", "lr") and is_plain_value(value)
            if not self.optimizer_state.is_memory(key)
        }
        for option in self.rates.options:
            if option.applies_to(group) and option.field in options:
                option.put(options, 0.0)
        return options

"""Where the names of earlier releases are now. Each stays importable from its old path."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


def _at(home: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, home)


# Old module -> old name -> the module that has it now, with ":name" where that has changed too.
MOVED: dict[str, dict[str, str]] = {
    "runner.build.experiment": _at(
        "runner.compat.build", "build_dataset", "build_experiment", "build_policy", "build_subject", "optimizer_factory"
    ),
    "runner.build.preflight": _at("runner.compat.build", "check_components"),
    "runner.build.stored": {"stored_spec": "runner.inference.load", "restored": "runner.compat.launch"},
    "runner.build.trainer": {"build_tracker": "runner.compat.build", "loader_node": "runner.build.blueprint"}
    | _at("runner.build.placing", "build_parallel", "pass_size", "place"),
    "runner.data.cells": _at("runner.compat.tables", "is_numeric", "read_numbers")
    | _at("runner.data.tables.cells", "MISSING"),
    "runner.data.doubts": _at("runner.compat.tables", "question_categories", "refuse_total"),
    "runner.data.sheet": _at("runner.data.text_sheet", "Sheet", "read_sheet")
    | _at("runner.data.tables.files", "MAX_MIB"),
    "runner.data.table": _at("runner.compat.tables", "encode"),
    "runner.engine.compiled": _at("runner.engine.compiling.model_alone", "compile_for_updates"),
    "runner.engine.evaluation": {"Means": "runner.tasks.means", "new_evaluator": "runner.compat.evaluation"},
    "runner.engine.export": _at("runner.inference.exporter", "Call", "Exporter"),
    "runner.engine.fold": _at("runner.tasks.fold", "Fold"),
    "runner.engine.protocols": _at("runner.protocols", "Evaluator", "Output", "Stateful", "Task"),
    "runner.engine.weights": {"initialise": "runner.engine.init_from", "read_weights": "runner.engine.weight_sources"},
    "runner.launch.hardware": _at(
        "runner.hardware",
        *("check_ranks", "choose_threads", "configured", "device_name", "device_type", "gpu_count", "ranks_per_node"),
    ),
    "runner.launch.inference": _at("runner.compat.launch", "loaded"),
    "runner.launch.torchrun": _at("runner.compat.launch", "run_ranks"),
    "runner.loader.source": _at("runner.protocols", "Loader") | _at("runner.system.devices", "to_device"),
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Forwarding(spec.loader)
        return spec


class _Forwarding(Loader):
    """Loads what is left of a module, if anything, and has it look up the rest when that is asked for."""

    def __init__(self, own: Loader | None) -> None:
        self.own = own

    def exec_module(self, module: ModuleType) -> None:
        homes = MOVED[module.__name__]

        def forward(name: str) -> object:
            if name not in homes:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            home, _, renamed = homes[name].partition(":")
            return getattr(import_module(home), renamed or name)

        vars(module)["__getattr__"] = forward
        if self.own:
            self.own.exec_module(module)
        else:
            vars(module)["__all__"] = list(homes)

"""Where the names of earlier releases are now. Old scripts import them, and stored configs name them in `_target_`."""

from typing import Any, TypeVar

T = TypeVar("T")


def _at(home: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), home)


# All paths are under `runner.`. First, the modules that have moved whole.
MODULES = {
    "adapters.lora": "models.lora",
    "build.components": "assembly.instantiate",
    "build.experiment": "assembly.experiment",
    "build.facts": "assembly.data.facts",
    "build.plan": "assembly.plan",
    "build.preflight": "assembly.preflight",
    "build.preview": "assembly.trials.preview",
    "build.probe": "assembly.trials.probe",
    "build.torch_policy": "assembly.torch_policy",
    "build.trainer": "assembly.trainer",
    "clock": "config.clock",
    "config.explain": "config.composition.explain",
    "data.arrays": "data.images.arrays",
    "data.boxes": "data.detection.boxes",
    "data.coco": "data.detection.coco",
    "data.corpus": "data.text.corpus",
    "data.digits": "data.images.digits",
    "data.fashion_mnist": "data.images.fashion_mnist",
    "data.image_files": "data.images.files",
    "data.image_folder": "data.images.folder",
    "data.labelme": "data.detection.labelme",
    "data.language.instructions": "data.text.instructions",
    "data.language.padding": "data.text.padding",
    "data.language.text_table": "data.text.text_table",
    "data.masks": "data.images.masks",
    "data.pipeline": "data.images.pipeline",
    "data.preprocessing": "data.images.preprocessing",
    "data.table": "data.tables.table",
    "data.torchvision_sets": "data.images.torchvision_sets",
    "data.voc": "data.detection.voc",
    "data.yolo": "data.detection.yolo",
    "distributed": "parallel.group",
    "engine.checkpoint_files": "checkpoint.files",
    "engine.ballots": "compat.ballots",
    "engine.checkpoints": "checkpoint.saving",
    "engine.compiled": "engine.compiling.step",
    "engine.evaluation": "engine.validation.validator",
    "engine.monitor": "engine.validation.monitor",
    "engine.parallel": "parallel.wrappers",
    "engine.profiler": "engine.debug.profiler",
    "engine.unit": "tasks.task_module",
    "engine.update_rules": "engine.compiling.update_rules",
    "engine.weights": "checkpoint.weights",
    "files": "system.files",
    "layer_summary": "introspection.layer_summary",
    "processes": "system.processes",
    "run_dir": "store.run_dir",
    "seeding": "system.seeding",
    "sharded": "tensors.sharded",
    "tasks.fold": "tasks.target_scaling",
    "terminal": "system.terminal",
}
# Then single names: old module -> old name -> the module that has it now, with ":name" where that has changed too.
NAMES: dict[str, dict[str, str]] = {
    "build.experiment": {"Subject": "assembly.experiment:Components"}
    | _at("compat.build", "build_dataset build_experiment build_policy build_subject optimizer_factory"),
    "build.preflight": _at("compat.build", "check_components"),
    "build.probe": _at("compat.build", "Probe make_monitor"),
    "build.stored": {"stored_spec": "inference.load", "restored": "compat.launch"},
    "build.trainer": {"build_trainer": "compat.engine", "build_parallel": "assembly.placing"}
    | {"loader_node": "assembly.blueprint"}
    | _at("compat.build", "build_loader build_tracker build_validator pass_size place"),
    "config.settings": _at("config.names", "read_settings"),
    "data.boxes": _at("data.detection.fields", "flag number stated_size"),
    "data.cells": _at("compat.tables", "is_numeric read_numbers") | _at("data.tables.cells", "MISSING"),
    "data.doubts": _at("compat.tables", "question_categories refuse_total"),
    "data.images": _at("data.images.reading", "MAX_MIB MAX_PIXELS SUFFIXES check_image is_litter list_images")
    | _at("data.images.reading", "read_header read_image to_tensor"),
    "data.sheet": _at("compat.text_sheet", "Sheet read_sheet") | _at("data.tables.files", "MAX_MIB"),
    "data.table": _at("compat.tables", "encode"),
    "data.text": _at("data.text.characters", "Characters MAX_MIB"),
    "engine.checkpoint_files": _at("tensors.copies", "snapshot"),
    "engine.compiled": _at("compat.engine", "CompiledStep"),
    "engine.control": _at("compat.engine", "Control"),
    "engine.evaluation": _at("tasks.means", "Means") | _at("compat.evaluation", "Validator new_evaluator"),
    "engine.export": _at("inference.exporter", "Call Exporter"),
    "engine.fold": {"Fold": "tasks.target_scaling:TargetScaling"},
    "engine.loop": _at("compat.engine", "Trainer"),
    "engine.parallel": _at("compat.parallel", "Local Replicated Sharded"),
    "engine.protocols": _at("protocols", "Evaluator Output Stateful Task"),
    "engine.step": {"TrainStep": "compat.engine", "autocast": "engine.precision"},
    "engine.unit": {"Unit": "tasks.task_module:TaskModule"},
    "engine.weights": {"initialise": "checkpoint.init_from", "read_weights": "checkpoint.weight_sources"},
    "launch.hardware": _at("parallel.hardware", "check_ranks choose_threads configured device_name device_type")
    | _at("parallel.hardware", "gpu_count ranks_per_node"),
    "launch.inference": _at("compat.launch", "loaded"),
    "launch.torchrun": _at("compat.launch", "run_ranks"),
    "loader.source": _at("protocols", "Loader") | _at("system.devices", "to_device"),
    "tasks.fold": {"Fold": "tasks.target_scaling:TargetScaling"},
}


def current_path(path: str) -> str:
    """Today's dotted path of a class or a function. A path that has not moved is returned as it is."""
    module, _, name = path.removeprefix("runner.").rpartition(".")
    home = NAMES.get(module, {}).get(name) or MODULES.get(module)
    if not (home and path.startswith("runner.")):
        return path
    return f"runner.{home.replace(':', '.')}" if ":" in home else f"runner.{home}.{name}"


def with_current_targets(tree: T) -> T:
    """Change each `_target_` in nested dicts and lists to today's path, so that configs of any age can be compared."""
    if isinstance(tree, dict):
        for key in ("_target_", "_given_"):
            if isinstance(tree.get(key), str):
                tree[key] = current_path(tree[key])
    children: Any = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
    for child in children:
        with_current_targets(child)
    return tree

"""What a program needs beside an exported model to use it without runner. The manual has the format."""

from typing import Any

from runner.assembly.experiment import Components
from runner.data.images.files import ImageFiles, SmallImageFiles
from runner.data.images.pipeline import Pipeline
from runner.data.images.preprocessing import READ, SCALE, Step, read_step
from runner.inference.image_inputs import has_builtin_reader, image_reader


def describe(components: Components) -> dict[str, Any]:
    """An entry is None where the run has no such thing, or where only the user's own code knows it."""
    facts = components.facts.known
    classes, columns, alphabet = class_names(components), facts.get("columns"), facts.get("alphabet")
    if isinstance(columns, dict) and all(isinstance(column, dict) for column in columns.values()):
        columns = [{"name": name, **column} for name, column in columns.items()]  # Not every parser keeps an order.
    if isinstance(alphabet, list):
        alphabet = [chr(point) if isinstance(point, int) else point for point in alphabet]
    return {
        "classes": classes,
        "first_class": None if classes is None else int(facts.get("task") == "detection"),  # 0 is its background
        "image": _image_steps(components),
        "columns": columns,
        "alphabet": alphabet,
        "target_offset": next((scaling.offset for scaling in components.folds() if scaling.offset), None),
    }


def class_names(components: Components) -> list[str] | None:
    facts, own = components.facts.known, getattr(components.val, "classes", None)
    if facts.get("classes") is None and facts.get("target_kind") == "class" and isinstance(own, list | tuple):
        return list(map(str, own))
    return facts.get("classes")


def _image_steps(components: Components) -> list[Step] | None:
    """What `predict` does to an image file; for data given from Python, what validation does."""
    if "predict" not in components.blueprint.data:
        pipeline = getattr(components.val, "pipeline", None)
        return pipeline.steps() if isinstance(pipeline, Pipeline) and not pipeline.transforms else None
    if not has_builtin_reader(components):
        return None
    reader = image_reader(components)([])
    if isinstance(reader, ImageFiles):
        return reader.pipeline.steps()
    if not isinstance(reader, SmallImageFiles):
        return [READ, SCALE]
    return [
        read_step(reader.pixel_range),
        *([{"op": "grey"}] if reader.channels == 1 else []),
        {"op": "resize", "width": reader.width, "height": reader.height, "interpolation": "bicubic"},
        SCALE,
        *([reader.preprocessing.normalising()] if reader.preprocessing else []),
    ]

"""Files for inference. Each is read back and run before it gets its name."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from runner.checkpoint.weights import folded, write_weights
from runner.errors import RunError, first_line
from runner.inference import model_calls
from runner.inference.model_calls import Call, named_inputs, named_tensors, plain, tensors_in
from runner.system.files import atomic
from runner.tasks.bound_task import bound
from runner.tasks.target_scaling import TargetScaling
from runner.tensors.copies import snapshot

log = logging.getLogger(__name__)
TOLERANCE = 1e-3  # relative to the largest output


class Exporter:
    """It changes `model`: the target scalings `folds` go into its weights, and `merge` merges its adapter."""

    def __init__(
        self,
        model: nn.Module,
        task: object,
        folds: Sequence[TargetScaling],
        calls: Sequence[Call | None],
        merge: Callable[[], None] | None = None,
    ) -> None:
        self.model, self.scalings = model, folds
        given = model_calls.without_labels(model, [call for call in calls if call])
        self.lengths = model_calls.other_lengths(model, given[0]) if given else {}
        self.calls, self.batches = [*given, *self.lengths.values()], len(given)
        self.files: dict[str, dict[str, Any]] = {}  # what there is to say of each one written
        self.tolerance = TOLERANCE
        self.weights = {} if merge else snapshot(model.state_dict(), "model")
        # A task that scales its targets can say what the live model predicts, in the target's own units.
        own = bound(task)
        infer = (own.members.infer if folds else None) or type(model).__call__
        with torch.no_grad():
            outputs = [plain(infer(model, *arguments, **keywords)) for arguments, keywords in self.calls]
        self.expected = [named_tensors(output) for output in outputs]
        if merge:
            merge()
            self.weights = snapshot(model.state_dict(), "model")
            self.tolerance = adapter_tolerance(model)
        own.release(model)
        model.load_state_dict(folded(self.weights, folds), strict=False)

    def signature(self) -> dict[str, Any]:
        """The inputs and outputs in their order. A size that can vary is a name among the inputs, else None."""
        if not self.calls:
            return {"inputs": None, "outputs": None}
        names = {
            axis: f"length{number + 1 if number else ''}" for number, axes in enumerate(self.lengths) for axis in axes
        }
        inputs = []
        for place, (name, tensor) in enumerate(named_inputs(self.model, self.calls[0]).items()):
            sizes = _steady([t[place] for t in map(tensors_in, self.calls) if place < len(t)])
            shape = [names.get((place, d), "batch" if d == 0 and n is None else n) for d, n in enumerate(sizes)]
            inputs.append(_entry(name, tensor, shape) | {"example_shape": list(tensor.shape)})
        outputs = [
            _entry(name or "output", tensor, _steady([found[name] for found in self.expected if name in found]))
            for name, tensor in self.expected[0].items()
        ]
        return {"inputs": inputs, "outputs": outputs}

    def safetensors(self, path: Path) -> str:
        with atomic(path) as temporary:
            write_weights(temporary, self.weights, self.scalings)
            self.model.load_state_dict(load_file(temporary), strict=False)
            self.files[path.name] = {}
            if not self.calls:
                return "written; its outputs were not checked, as the task calls only parts of the model"
            return self._check(path, self.model)

    def program(self, path: Path) -> str:
        def write(temporary: Path, program: torch.export.ExportedProgram) -> Callable[..., Any]:
            with temporary.open("wb") as file:
                torch.export.save(program, file)
            with temporary.open("rb") as file:
                return torch.export.load(file).module()

        return self._traced(path, "torch.export", write)

    def onnx(self, path: Path) -> str:
        import onnxruntime

        def write(temporary: Path, program: torch.export.ExportedProgram) -> Callable[..., Any]:
            converted = torch.onnx.export(program, dynamo=True, verbose=False)
            assert converted
            temporary.write_bytes(converted.model_proto.SerializeToString())
            options = onnxruntime.SessionOptions()
            options.log_severity_level = 4  # A failed check is reported once, by us.
            session = onnxruntime.InferenceSession(temporary, options, providers=["CPUExecutionProvider"])
            names = [entry.name for entry in session.get_inputs()]
            self.files[path.name] = {"inputs": names, "outputs": [entry.name for entry in session.get_outputs()]}

            def run(*arguments: Any, **keywords: Any) -> list[Tensor]:
                arrays = [tensor.numpy() for tensor in tensors_in((arguments, keywords))]
                return [torch.from_numpy(array) for array in session.run(None, dict(zip(names, arrays, strict=True)))]

            return run

        return self._traced(path, "The ONNX exporter", write)

    def _traced(self, path: Path, tool: str, write: Callable[..., Callable[..., Any]]) -> str:
        def attempt(free: bool) -> str:
            with atomic(path) as temporary, _attempt(tool):
                finding = self._check(path, write(temporary, self._trace(free)), free)
            self.files.setdefault(path.name, {})["fixed_length"] = not free
            return finding

        try:
            return attempt(free=True)
        except RunError as error:
            if not self.lengths:
                raise
            finding, reason = attempt(free=False), first_line(error)
        log.warning(
            f"{path} takes only the length that it was traced with. Exporting with a dynamic length failed: {reason}"
        )
        return f"{finding}; its length is fixed"

    def _trace(self, free: bool) -> torch.export.ExportedProgram:
        if not self.calls:
            raise RunError("The task calls only parts of the model, so there is no forward pass to export.")
        arguments, keywords = self.calls[0]
        lengths = {axis for axes in self.lengths for axis in axes} if free else set()
        shapes = torch.export.ShapesCollection()
        for place, tensor in enumerate(tensors_in(self.calls[0])):
            shapes[tensor] = {d: torch.export.Dim.AUTO for d in range(tensor.ndim) if d == 0 or (place, d) in lengths}
        with self.model.register_forward_hook(lambda _, __, output: plain(output)):
            return torch.export.export(self.model, arguments, keywords, dynamic_shapes=shapes)

    def _check(self, path: Path, run: Callable[..., Any], free: bool = True) -> str:
        worst, count = 0.0, None if free else self.batches
        for (arguments, keywords), named in zip(self.calls[:count], self.expected[:count], strict=True):
            with torch.no_grad():
                found = tensors_in(plain(run(*arguments, **keywords)))
            worst = max(worst, compared(path, found, list(named.values()), self.tolerance))
        also = ", also at another length" if free and self.lengths else ""
        return f"outputs within {worst:.2g} of the model's{also}"


def compared(path: Path, found: list[Tensor], expected: list[Tensor], tolerance: float = TOLERANCE) -> float:
    """The largest difference between a file's outputs and the model's, if it is small enough to keep the file."""
    if [t.shape for t in found] != [t.shape for t in expected]:
        raise RunError(f"{path} was not kept: its outputs have other shapes than the model's.")
    worst = 0.0
    for got, wanted in zip(found, expected, strict=True):
        if wanted.numel():
            difference = float((got.double() - wanted.double()).abs().max())
            worst = max(worst, difference)
            if not difference <= tolerance * max(float(wanted.double().abs().max()), 1e-6):
                raise RunError(f"{path} was not kept: its outputs differ from the model's by {difference:.3g}.")
    return worst


def adapter_tolerance(model: nn.Module) -> float:
    """An adapter is rounded to the base's precision when it is merged, and when transformers opens it."""
    return max([TOLERANCE, *(8 * torch.finfo(p.dtype).eps for p in model.parameters() if p.is_floating_point())])


def _steady(tensors: list[Tensor]) -> list[int | None]:
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(t.shape for t in tensors), strict=False)]


def _entry(name: str, tensor: Tensor, shape: Sequence[int | str | None]) -> dict[str, Any]:
    return {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape}


@contextmanager
def _attempt(tool: str) -> Iterator[None]:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (RunError, OSError):
        raise
    except Exception as error:
        reason = first_line(error)
        raise RunError(f"{tool} cannot export this model: {reason}\nThe safetensors file is written.") from error

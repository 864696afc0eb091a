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
from torch.utils._pytree import tree_leaves

from runner.engine.bound_task import bound
from runner.engine.checkpoint_files import snapshot
from runner.engine.weights import folded, write_weights
from runner.errors import RunError
from runner.files import atomic
from runner.tasks.fold import Fold

Call = tuple[tuple[Any, ...], dict[str, Any]]
_TOLERANCE = 1e-3  # relative to the largest output


class Exporter:
    """Takes `model` over: its weights end up folded."""

    def __init__(self, model: nn.Module, task: Any, folds: Sequence[Fold], calls: Sequence[Call | None]) -> None:
        self.model, self.folds = model, folds
        self.calls = [call for call in calls if call]
        self.weights = snapshot(model.state_dict(), "model")
        # A task with folds can say what the live model predicts, in the target's own units.
        own = bound(task)
        infer = (own.members.infer if folds else None) or type(model).__call__
        with torch.no_grad():
            self.expected = [_tensors(infer(model, *arguments, **keywords)) for arguments, keywords in self.calls]
        own.release(model)
        model.load_state_dict(folded(self.weights, folds), strict=False)

    def safetensors(self, path: Path) -> str:
        with atomic(path) as temporary:
            write_weights(temporary, self.weights, self.folds)
            self.model.load_state_dict(load_file(temporary), strict=False)
            if not self.calls:
                return "written; its outputs were not checked, as the task calls only parts of the model"
            return self._check(path, self.model)

    def program(self, path: Path) -> str:
        with atomic(path) as temporary, _attempt("torch.export"):
            with temporary.open("wb") as file:
                torch.export.save(self._trace(), file)
            with temporary.open("rb") as file:
                return self._check(path, torch.export.load(file).module())

    def onnx(self, path: Path) -> str:
        import onnxruntime

        with atomic(path) as temporary, _attempt("The ONNX exporter"):
            program = torch.onnx.export(self._trace(), dynamo=True, verbose=False)
            assert program
            temporary.write_bytes(program.model_proto.SerializeToString())
            session = onnxruntime.InferenceSession(temporary, providers=["CPUExecutionProvider"])

            def run(*arguments: Any, **keywords: Any) -> list[Tensor]:
                arrays = [tensor.numpy() for tensor in _tensors((arguments, keywords))]
                feed = {entry.name: array for entry, array in zip(session.get_inputs(), arrays, strict=True)}
                return [torch.from_numpy(array) for array in session.run(None, feed)]

            return self._check(path, run)

    def _trace(self) -> torch.export.ExportedProgram:
        if not self.calls:
            raise RunError("The task calls only parts of the model, so there is no forward pass to export.")
        arguments, keywords = self.calls[0]
        shapes = torch.export.ShapesCollection()
        for tensor in _tensors(self.calls[0]):
            shapes[tensor] = {0: torch.export.Dim.AUTO} if tensor.ndim else {}
        return torch.export.export(self.model, arguments, keywords, dynamic_shapes=shapes)

    def _check(self, path: Path, run: Callable[..., Any]) -> str:
        worst = 0.0
        for (arguments, keywords), expected in zip(self.calls, self.expected, strict=True):
            with torch.no_grad():
                found = _tensors(run(*arguments, **keywords))
            if [t.shape for t in found] != [t.shape for t in expected]:
                raise RunError(f"{path} was not kept: its outputs have other shapes than the model's.")
            for got, wanted in zip(found, expected, strict=True):
                if wanted.numel():
                    difference = float((got.double() - wanted.double()).abs().max())
                    worst = max(worst, difference)
                    if not difference <= _TOLERANCE * max(float(wanted.double().abs().max()), 1e-6):
                        raise RunError(f"{path} was not kept: its outputs differ from the model's by {difference:.3g}.")
        return f"outputs within {worst:.2g} of the model's"


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


@contextmanager
def _attempt(tool: str) -> Iterator[None]:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (RunError, OSError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise RunError(f"{tool} cannot export this model: {reason}\nThe safetensors file is written.") from error

"""What a module finds as `self.logger`. It hands everything to `run.log`, and so to whichever logger the run has."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch

from runner.errors import ConfigError
from runner.lightning.logged import training_name

if TYPE_CHECKING:
    from runner.lightning.trainer import Trainer


class Lacking(ConfigError, AttributeError):
    """A module asks for a part of Lightning that runner does not have. The trial before training reports it."""


class Logger:
    """It is its own `experiment`, with the methods of TensorBoard's writer. The step is always the run's."""

    name = "runner"

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer

    def __getattr__(self, name: str) -> NoReturn:
        raise Lacking(
            f"self.logger has no {name} in runner. It has log_metrics, and its `experiment` has add_scalar, "
            "add_image, add_images, add_figure and add_text."
        )

    @property
    def experiment(self) -> Self:
        return self

    @property
    def log_dir(self) -> str:
        return self.trainer.log_dir

    save_dir = log_dir

    def log_metrics(self, metrics: Mapping[str, object], step: int | None = None) -> None:
        for name, value in metrics.items():
            self._send(name, value)

    def log_hyperparams(self, *arguments: object, **options: object) -> None:
        """The run's logger has its whole config already."""

    def add_scalar(self, tag: str, scalar_value: object, global_step: int | None = None) -> None:
        self._send(tag, scalar_value)

    def add_text(self, tag: str, text_string: str, global_step: int | None = None) -> None:
        self._send(tag, text_string)

    def add_figure(self, tag: str, figure: object, global_step: int | None = None) -> None:
        self._send(tag, figure)

    def add_image(self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "CHW") -> None:
        self.add_images(tag, img_tensor, global_step, dataformats)

    def add_images(self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "NCHW") -> None:
        images = torch.as_tensor(img_tensor)
        for axis in (axis for axis in "NC" if axis not in dataformats):
            images, dataformats = images[None], axis + dataformats
        self._send(tag, images.permute([dataformats.index(axis) for axis in "NCHW"]))

    def _send(self, name: str, value: object) -> None:
        if self.trainer.run:
            self.trainer.run.log(training_name(name), value)

"""What a module finds as `self.trainer`: Lightning's names for the run, and the calls of the module's hooks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.config.settings import Settings
from runner.engine.run import Run
from runner.errors import RunError
from runner.lightning.kinds import is_module, overrides
from runner.lightning.logged import Logged
from runner.lightning.logger import Lacking, Logger
from runner.lightning.traces import is_metric
from runner.parallel.group import Group
from runner.system.devices import CPU, device_of
from runner.system.seeding import random_state_kept

if TYPE_CHECKING:
    from runner.lightning.schedulers import SchedulerConfig

_PRECISION = {"bf16": "bf16-mixed", "fp16": "16-mixed"}


class Data(Protocol):
    """The run's data module and loaders. They are made when first asked for."""

    def data_module(self) -> Any:
        """None if the run has none."""

    def loaders(self, split: str) -> Any: ...


class Trainer:
    """Until it has a `run`, as while the data is set up, it describes a single process."""

    barebones = fast_dev_run = False
    progress_bar_callback = checkpoint_callback = early_stopping_callback = ckpt_path = None
    callbacks = checkpoint_callbacks = ()
    accumulate_grad_batches = 1  # A batch, as the trainer counts them, is a whole step.
    limit_train_batches = 1.0
    check_val_every_n_epoch = 1

    def __init__(self, settings: Settings, data: Data) -> None:
        self.settings, self.data = settings, data
        self.has_validation = False
        self.val_sets: Sequence[str] = ()  # their names, if they have any
        self.lightning_module: Any = None
        self.run: Run | None = None
        self.stage = "train"  # or validate, test, or sanity_check for the trials before training
        self.at: int | None = None  # the step that is meant, where that is not the latest
        self.updates: int | None = None  # the same for the count of updates
        self.optimizers: list[Optimizer] = []
        self.lr_scheduler_configs: list[SchedulerConfig] = []
        self.first_rates: list[float] = []  # that the schedulers give the groups for the first step
        self.callback_metrics: dict[str, Tensor] = {}
        self.stages_set_up: set[tuple[int, str]] = set()
        self.strategy, self.logger = _Strategy(self), Logger(self)
        self._hooks: dict[str, bool] = {}
        # `LightningModule.log` goes through these three.
        self._results: Logged | None = None
        self._logger_connector = SimpleNamespace(should_reset_tensors=lambda hook: False)
        self._accelerator_connector = SimpleNamespace(is_distributed=False)  # `Logged` merges the ranks in any case.

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        """A copy of the data module, such as a worker's, has no trainer."""
        return type(None), ()

    def __getattr__(self, name: str) -> NoReturn:
        raise Lacking(
            f"self.trainer.{name} is a part of Lightning's Trainer that runner does not have. "
            "The manual's reference page on Lightning lists what it has."
        )

    # For runner

    def attach(self, module: Any) -> None:
        self.lightning_module, module.trainer = module, self
        module._metric_attributes = None  # It finds metrics by their ids, which those of a copy do not have.

    def detach(self) -> None:
        self.lightning_module.trainer = self.lightning_module._metric_attributes = None

    def follow_device(self) -> None:
        """FSDP moves the weights without `to`, which is what tells a module and its metrics their device."""
        module = self.lightning_module
        if module.device != (device := device_of(module)):
            for layer in module.modules():
                if is_metric(layer):
                    layer.to(device)
                elif is_module(type(layer)):
                    layer._device = device

    def set_up(self, holder: Any, stage: str) -> None:
        """Call `setup` on the module or the data module, once for each stage."""
        if (id(holder), stage) not in self.stages_set_up:
            self.stages_set_up.add((id(holder), stage))
            holder.setup(stage=stage)

    def prepare_data(self, holder: Any, group: Group) -> None:
        """One rank of each machine does it, or one of all, and the others wait."""
        if overrides(holder, "prepare_data") and (id(holder), "prepare") not in self.stages_set_up:
            self.stages_set_up.add((id(holder), "prepare"))
            if group.first_on_host if getattr(holder, "prepare_data_per_node", True) else group.leader:
                with random_state_kept(CPU):  # Or this rank would draw other numbers than the rest.
                    holder.prepare_data()
            group.gather(None)

    def has(self, hook: str) -> bool:
        if hook not in self._hooks:
            self._hooks[hook] = overrides(self.lightning_module, hook)
        return self._hooks[hook]

    def call(self, hook: str, *arguments: object) -> Any:
        """Call the module's method if it has its own. `self.log` takes its defaults from the hook's name."""
        if not self.has(hook):
            return None
        module = self.lightning_module
        before, module._current_fx_name = module._current_fx_name, hook
        try:
            return getattr(module, hook)(*arguments)
        finally:
            module._current_fx_name = before

    def transferred(self, batch: object, loader: int = 0) -> Any:
        """`batch` after the hooks around the move to the device. The data module's come before the module's."""
        data_module, module = self.datamodule, self.lightning_module
        for hook in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"):
            arguments = (batch, module.device, loader) if hook.startswith("transfer") else (batch, loader)
            if data_module is not None and overrides(data_module, hook):
                batch = getattr(data_module, hook)(*arguments)
            elif self.has(hook):
                batch = self.call(hook, *arguments)
        return batch

    @contextmanager
    def doing(self, stage: str, logged: Logged) -> Iterator[None]:
        before = self.stage, self._results
        self.stage, self._results = stage, logged
        try:
            yield
        finally:
            self.stage, self._results = before

    def note(self, values: Mapping[str, float]) -> None:
        self.callback_metrics |= {name: torch.tensor(value) for name, value in values.items()}

    @property
    def group(self) -> Group:
        return self.run.group if self.run else Group()

    @property
    def batch_index(self) -> int:
        return self._step % self._run.engine_clock.steps_per_epoch

    @property
    def _step(self) -> int:
        """The step under way, or the one that the present hook or validation follows."""
        return max(self._run.step - 1, 0) if self.at is None else self.at

    @property
    def _run(self) -> Run:
        if self.run is None:
            raise RunError("self.trainer cannot know the run's length before the data is set up. Read it later.")
        return self.run

    # Lightning's names

    @property
    def current_epoch(self) -> int:
        return self._step // self.run.engine_clock.steps_per_epoch if self.run else 0

    @property
    def global_step(self) -> int:
        return self.updates if self.updates is not None else self.run.step if self.run else 0

    @property
    def max_epochs(self) -> int:
        return self.run.clock.epochs if self.run else self.settings.trainer.epochs

    @property
    def max_steps(self) -> int:
        if self.settings.trainer.length_key == "trainer.epochs":
            return -1
        return self.run.clock.total_steps if self.run else self.settings.trainer.max_steps or -1

    @property
    def estimated_stepping_batches(self) -> int:
        return self._run.clock.total_steps

    @property
    def num_training_batches(self) -> int:
        return self._run.clock.steps_per_epoch

    @property
    def is_last_batch(self) -> bool:
        return self.batch_index + 1 == self._run.engine_clock.steps_per_epoch

    @property
    def should_stop(self) -> bool:
        return self._run.stop_reason is not None

    @should_stop.setter
    def should_stop(self, stop: bool) -> None:
        if stop:
            self._run.stop("the module set trainer.should_stop")

    @property
    def state(self) -> SimpleNamespace:
        return SimpleNamespace(fn="test" if self.testing else "fit", stage=self.stage)

    training = property(lambda self: self.stage == "train")
    validating = property(lambda self: self.stage == "validate")
    testing = property(lambda self: self.stage == "test")
    predicting = property(lambda self: self.stage == "predict")
    sanity_checking = property(lambda self: self.stage == "sanity_check")
    evaluating = property(lambda self: self.stage in ("validate", "test"))

    world_size = property(lambda self: self.group.size)
    global_rank = property(lambda self: self.group.rank)
    local_rank = property(lambda self: self.group.rank % self.group.ranks_on_host)
    node_rank = property(lambda self: self.group.rank // self.group.ranks_on_host)
    num_devices = property(lambda self: self.group.ranks_on_host)
    num_nodes = property(lambda self: self.group.size // self.group.ranks_on_host)
    is_global_zero = property(lambda self: self.group.leader)

    model = property(lambda self: self.lightning_module)
    datamodule = property(lambda self: self.data.data_module())
    train_dataloader = property(lambda self: self.data.loaders("train"))
    val_dataloaders = property(lambda self: self.data.loaders("val"))
    test_dataloaders = property(lambda self: self.data.loaders("test"))

    loggers = property(lambda self: [self.logger])
    logged_metrics = property(lambda self: self.callback_metrics)
    log_dir = default_root_dir = property(lambda self: str(self._run.directory))
    log_every_n_steps = property(lambda self: self.settings.log.period)
    gradient_clip_val = property(lambda self: self.settings.trainer.clip_grad_norm)
    precision = property(lambda self: _PRECISION.get(self.settings.trainer.precision, "32-true"))


class _Strategy:
    """`self.trainer.strategy`: the exchanges between ranks."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    root_device = property(lambda self: self.trainer.group.device)
    _lightning_optimizers = property(lambda self: self.trainer.optimizers)  # for `self.optimizers()`

    def all_gather(self, tensor: Tensor, group: object = None, sync_grads: bool = False) -> Tensor:
        """As in Lightning, several ranks' tensors come along a new first dimension, and one rank's as it is."""
        run = self.trainer.run
        tensor = tensor if sync_grads else tensor.detach()
        if run is None:
            return tensor
        stacked = run.gather(tensor[None])
        return stacked if run.group.size > 1 else stacked[0]

    def reduce(self, tensor: Tensor, group: object = None, reduce_op: str = "mean") -> Tensor:
        stacked = self.trainer.group.stack(tensor.detach())
        return getattr(stacked, {"sum": "sum", "max": "amax", "min": "amin"}.get(reduce_op, "mean"))(0)

    def broadcast(self, value: object, src: int = 0) -> object:
        return self.trainer.group.gather(value)[src]

    def barrier(self, name: str | None = None) -> None:
        self.trainer.group.gather(None)

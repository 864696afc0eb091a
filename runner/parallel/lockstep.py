"""Holding FSDP's ranks to one order of blocks.

A gather does not say whose weights it is for. Ranks at two blocks of one size would each get a mixture of both.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from runner.errors import RunError
from runner.system.seeding import mix

_CLOSELY = 32  # training passes in which GPUs compare before every block; later, only when a pass ends


class Lockstep:
    """It must come after `fully_shard`, so that its hooks come first."""

    def __init__(self, task_module: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        names = {module: name.removeprefix("model.") for name, module in task_module.named_modules()}
        self.path, self.passes, self.always = 0, 0, device.type == "cpu"
        for number, block in enumerate(blocks, 1):
            block.register_forward_pre_hook(partial(self._before, number, names[block]), prepend=True)
        task_module.register_forward_hook(self._after)

    @torch.compiler.disable
    def _before(self, number: int, name: str, *_: object) -> None:
        self.path = mix(self.path, number) >> 2
        if self.always or self.passes < _CLOSELY:
            self._compare(f"about to call {name}")

    def _after(self, *_: object) -> None:
        self._compare("at the end of a pass")
        self.path, self.passes = 0, self.passes + torch.is_grad_enabled()

    def _compare(self, where: str) -> None:
        ends = torch.tensor([self.path, -self.path])
        dist.all_reduce(ends, dist.ReduceOp.MAX)
        if ends[0] != -ends[1]:
            raise RunError(
                f"trainer.parallel=fsdp: the ranks call different blocks of the model (this one is {where}), "
                "as LayerDrop and routed experts do.\nMake the choice the same on all ranks, or use "
                "trainer.parallel=ddp with trainer.find_unused_parameters=true."
            )

"""What the server that forks the tests' commands does once, so that no command has to."""

import gc
from importlib import import_module

from runner.config.compose import composer

for module in (
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "torch.utils.tensorboard"),
    *("runner.launch.start", "runner.launch.torchrun", "runner.cli.train", "runner.cli.multirun"),
    *("runner.stats.tensorboard", "tests.support.processes"),
):
    import_module(module)
with composer() as source:
    source.compose(["seed=0"])
gc.freeze()

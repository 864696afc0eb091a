"""`torch.compile` on the stand-in. Dynamo cannot trace its tensors, so a function that gets one runs as it is.

That still holds the code of runner's graphs to the rules on mixing devices.
"""

import functools
import inspect

import torch
from torch.utils._pytree import tree_any_only


def install(stand_in):
    compile_for_real = torch.compile

    @functools.wraps(compile_for_real)
    def compile_for_the_host(model=None, **options):
        compiled = compile_for_real(model, **options)
        if not inspect.isroutine(model):
            return compiled

        def call(*args, **kwargs):
            on_device = tree_any_only(stand_in.OnDevice, lambda _: True, (args, kwargs))
            return (model if on_device else compiled)(*args, **kwargs)

        return call

    torch.compile = compile_for_the_host

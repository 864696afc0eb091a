"""Recording the operations that torch runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class Dispatched(TorchDispatchMode):
    """Calls `see(name, arguments by name, result)` for each operation, those of backward passes too."""

    def __init__(self, see):
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        names = (argument.name for argument in op._schema.arguments)
        self.see(op.overloadpacket.__name__, dict(zip(names, args, strict=False)) | (kwargs or {}), result)
        return result

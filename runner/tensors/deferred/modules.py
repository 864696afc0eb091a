"""Giving a module's deferred tensors their values."""

from collections.abc import Iterable

from torch import Tensor, nn

from runner.tensors.deferred.tensor import Deferred, release


def materialise(model: nn.Module, parameters: Iterable[Tensor], sharding: bool = False) -> None:
    """Replaces `parameters`, and every deferred tensor of `model` that is no parameter, by ordinary tensors."""
    wanted, made = {id(parameter) for parameter in parameters}, dict[int, tuple[Tensor, Tensor]]()

    def ordinary(value: object) -> object:
        if not isinstance(value, Deferred) or (isinstance(value, nn.Parameter) and id(value) not in wanted):
            return value
        if id(value) not in made:
            # Whatever still refers to a parameter must not hold its values once it is sharded.
            is_parameter = isinstance(value, nn.Parameter)
            tensor = value.computed(keep=not (is_parameter and sharding))
            tensor = nn.Parameter(tensor, value.requires_grad) if is_parameter else tensor
            vars(tensor).update({name: entry for name, entry in vars(value).items() if name != "_is_param"})
            made[id(value)] = value, tensor
        return made[id(value)][1]

    for layer in model.modules():
        for holder in (layer._parameters, layer._buffers, vars(layer)):
            for name, value in list(holder.items()):
                if isinstance(value, Deferred):
                    holder[name] = ordinary(value)  # type: ignore[assignment]
                elif type(value) is list and any(isinstance(entry, Deferred) for entry in value):
                    value[:] = map(ordinary, value)  # A recurrent layer has its weights in a list too.
    release()

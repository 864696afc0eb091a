"""The record of which layers of a model have an adapter, such as LoRA."""

from dataclasses import dataclass

from torch import nn

MARK = "_runner_adapted"  # the model's attribute


@dataclass(frozen=True)
class Adapted:
    """Plain data, because weights files carry it."""

    rank: int
    alpha: float
    dropout: float
    layers: list[str]
    whole: list[str]  # the model's own parameters that train

    def adds(self, name: str) -> bool:
        """Whether the adapter has brought this parameter."""
        return name.rpartition(".lora_")[0] in self.layers


def adapted(model: nn.Module) -> Adapted | None:
    return vars(model).get(MARK)

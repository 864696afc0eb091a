"""Saying where a sample of a dataset comes from."""

from torch.utils.data import Subset

from runner.introspection.members import read
from runner.protocols import InputMembers, Row


def origin_of(dataset: object, index: int) -> Row:
    """Such as its file, row or text. Empty for a dataset that has no `origin`."""
    if isinstance(dataset, Subset):
        return origin_of(dataset.dataset, int(dataset.indices[index]))
    origin = read(InputMembers, dataset).origin
    return dict(origin(index)) if origin else {}

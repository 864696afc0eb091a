"""A sum over the slices in one fixed order, wherever they are.

A node is a range of slices, and its sum is that of its two halves. Each rank sums the nodes that lie wholly within its
own slices, so it holds and sends as many tensors as the tree is deep, at most twice over.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

import torch
import torch.distributed as dist
from torch import Tensor

from runner.loader.order import own_slices
from runner.parallel.group import Group

Flats = list[Tensor]
NOTHING = -0.0  # Adding it changes no bit of any number, which 0.0 would do to -0.0.


def halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


@lru_cache(maxsize=8)
def nodes_by_rank(slices: int, ranks: int) -> list[list[range]]:
    """For each rank, the largest nodes that are its own, in order."""

    def within(node: range, own: range) -> Iterator[range]:
        if own.start <= node.start and node.stop <= own.stop:
            yield node
        elif node.start < own.stop and own.start < node.stop:
            for half in halves(node):
                yield from within(half, own)

    return [list(within(range(slices), own_slices(slices, rank, ranks))) for rank in range(ranks)]


def local_sum(
    node: range, new: Callable[[], Flats], add_slice: Callable[[int, Flats], None], free: Callable[[Flats], None]
) -> Flats:
    """`new` gives tensors of `NOTHING`. The slices are added in order."""
    if len(node) == 1:
        add_slice(node.start, flats := new())
        return flats
    left, right = halves(node)
    flats = local_sum(left, new, add_slice, free)
    if len(right) == 1:
        add_slice(right.start, flats)
    else:
        torch._foreach_add_(flats, other := local_sum(right, new, add_slice, free))
        free(other)
    return flats


def sum_over_ranks(own: list[Tensor], slices: int, group: Group) -> None:
    """From the flat sums of this rank's nodes, put the root's into the first. Their length divides by the ranks."""
    nodes = nodes_by_rank(slices, group.size)
    count = sum(map(len, nodes))
    if count <= 2:  # A sum of two is the same in either order.
        group.sum(own[0])
        return
    # Each rank finishes the tree for one stretch of the numbers, so no link carries more than its share.
    stretch = len(own[0]) // group.size
    sent = torch.stack([flat.view(group.size, stretch) for flat in own], 1) if len(own) > 1 else own[0]
    received = own[0].new_empty(count, stretch)
    dist.all_to_all_single(received, sent.view(-1, stretch), list(map(len, nodes)), [len(own)] * group.size)
    sums = dict(zip((node for each in nodes for node in each), received, strict=True))
    dist.all_gather(list(own[0].view(group.size, stretch)), _finish(range(slices), sums))


def _finish(node: range, sums: Mapping[range, Tensor]) -> Tensor:
    if node in sums:
        return sums[node]
    left, right = halves(node)
    return _finish(left, sums).add_(_finish(right, sums))

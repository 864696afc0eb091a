"""zlib's CRC-32 of bytes that are on a device, without copying them to the host.

A CRC is linear. So four bytes can be removed, if four others that a table gives are XORed into the message further
on. That folds a message of any length into a short one with the same CRC, and zlib does the rest.
"""

import zlib
from functools import cache, reduce

import torch
from torch import Tensor
from torch.nn import functional as F

_SHORT = 64  # the bytes that go to the host
_BLOCK = 4 * 2**20  # the bytes that are folded at once, which bounds the device memory that it takes
_ONES = 0xFFFFFFFF


def crc32(content: Tensor) -> int:
    """`content` is contiguous, of one dimension and of uint8."""
    if content.is_cpu or len(content) <= _SHORT:
        return zlib.crc32(content.cpu().numpy().data)
    return folded_crc32(content)


def folded_crc32(content: Tensor) -> int:
    width = min(_BLOCK, 1 << (len(content).bit_length() - 1))
    end = width + len(content) % width
    folded = F.pad(content[:end], (2 * width - end, 0))  # Leading zeros change nothing.
    folded[-end:][:4].bitwise_not_()  # CRC-32 begins by inverting these. The start value below keeps zlib from it.
    folded = _moved(folded[:width], width) ^ folded[width:]
    for start in range(end, len(content), width):
        folded = _moved(folded, width) ^ content[start : start + width]
    while width > _SHORT:
        width //= 2
        folded = _moved(folded[:width], width) ^ folded[width:]
    return zlib.crc32(folded.cpu().numpy().data, _ONES)


def _moved(content: Tensor, distance: int) -> Tensor:
    """The bytes that add as much to a CRC as `content` does, when they stand `distance` bytes further on."""
    tables, columns = _tables(distance, content.device), content.view(-1, 4).unbind(1)
    parts = (table[column.long()] for table, column in zip(tables, columns, strict=True))
    return reduce(torch.bitwise_xor, parts).view(torch.uint8)


@cache
def _tables(distance: int, device: torch.device) -> Tensor:
    """For each of four places and each value of the byte there, what it is moved to. `distance` is a power of 2."""
    if distance == 4:
        words = [(value << 8 * place).to_bytes(4, "little") for place in range(4) for value in range(256)]
        moved = b"".join((zlib.crc32(word, _ONES) ^ _ONES).to_bytes(4, "little") for word in words)
        tables = torch.frombuffer(bytearray(moved), dtype=torch.uint8)
    else:
        halfway = _tables(distance // 2, torch.device("cpu"))
        tables = _moved(halfway.flatten().view(torch.uint8), distance // 2)
    return tables.view(torch.int32).view(4, 256).to(device)

"""Laying out pictures for the loggers. A picture is uint8, of shape (C, H, W)."""

import math

import torch
from torch import Tensor

_MOST_APART = 8  # More than these go into one grid, if they are small.
_SMALL = 256
_GAP = 2
_HEAT_MAP_SIDE = 256


def stretched(values: Tensor) -> Tensor:
    """The finite `values` spread over 0..1. NaN becomes 0."""
    values = values.double()
    finite = values[values.isfinite()]
    if len(finite):
        values = (values - finite.min()) / ((finite.max() - finite.min()).item() or 1)
    return values.nan_to_num(0).clamp(0, 1)


def arranged(name: str, pictures: list[Tensor]) -> dict[str, Tensor]:
    """Pictures by their titles: each as `name/<index>`, or many small ones as one grid."""
    if len(pictures) > _MOST_APART and all(max(picture.shape) <= _SMALL for picture in pictures):
        return {name: _grid(pictures)}
    return {f"{name}/{index}": picture for index, picture in enumerate(pictures)}


def heat_map(rows: list[list[float]]) -> Tensor:
    """A square for each value, from white for the least to blue for the greatest. NaN is red."""
    values = torch.tensor(rows, dtype=torch.float64)
    white, blue, red = torch.tensor([[255, 255, 255], [8, 48, 107], [255, 0, 0]])[..., None, None]
    colours = torch.where(values.isnan(), red, white + (blue - white) * stretched(values)).round().byte()
    side = max(1, _HEAT_MAP_SIDE // max(values.shape))
    # A long vector would be one pixel high.
    return colours.repeat_interleave(max(side, 16 // len(rows)), dim=1).repeat_interleave(side, dim=2)


def _grid(pictures: list[Tensor]) -> Tensor:
    height, width = (max(picture.shape[axis] for picture in pictures) + _GAP for axis in (1, 2))
    columns = math.ceil(math.sqrt(len(pictures)))
    shape = (3, math.ceil(len(pictures) / columns) * height - _GAP, columns * width - _GAP)
    grid = torch.full(shape, 128, dtype=torch.uint8)
    for index, picture in enumerate(pictures):
        top, left = index // columns * height, index % columns * width
        grid[:, top : top + picture.shape[1], left : left + picture.shape[2]] = picture
    return grid

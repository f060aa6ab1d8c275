"""NVFP4 as the low-latency calls of DeepEP's forks return it."""

import torch
from torch import Tensor

from ferro_ep._native import TILE_ROWS

_TILE_COLUMNS = 4


def as_swizzled(scales: Tensor, local_experts: int) -> Tensor:
    """Tiled scales as masked GEMMs index them: `[32, 4, row tile, 4, column tile, expert]`."""
    rows, columns = scales.shape
    tiles = (rows // local_experts // TILE_ROWS, columns // _TILE_COLUMNS)
    physical = scales.view(torch.float8_e4m3fn).view(local_experts, *tiles, 32, 4, _TILE_COLUMNS)
    return physical.permute(3, 4, 1, 5, 2, 0)

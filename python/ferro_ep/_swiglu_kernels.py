"""The Triton kernels of `_swiglu`. A program takes whole rows, so a row's sum has a fixed order."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ELEMENTS, _MOST_COLUMNS = 2048, 512


def launch(kernel: Any, shape: torch.Size, *tensors: Tensor) -> None:
    """`shape` is that of the activations. The outputs among `tensors` must be contiguous."""
    rows, width = shape
    if rows == 0:
        return
    columns = min(triton.next_power_of_2(width), _MOST_COLUMNS)
    tile = (_TILE_ELEMENTS // columns, columns)
    with torch.cuda.device_of(tensors[0]):
        dense = (tensor.contiguous() for tensor in tensors)
        kernel[(triton.cdiv(rows, tile[0]),)](*dense, rows, width, *tile)


@triton.jit(do_not_specialize=["rows"])
def forward(
    projected: tl.tensor,
    row_weights: tl.tensor,
    out: tl.tensor,
    rows: int,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows))[:, None]
    weight = tl.load(row_weights + row, row < rows)
    for first in range(0, width, tile_columns):
        column = first + tl.arange(0, tile_columns)[None, :]
        inside, gate_at = (row < rows) & (column < width), row * 2 * width + column
        gate = tl.load(projected + gate_at, inside).to(tl.float32)
        up = tl.load(projected + gate_at + width, inside).to(tl.float32)
        tl.store(out + row * width + column, gate * tl.sigmoid(gate) * up * weight, inside)


@triton.jit(do_not_specialize=["rows"])
def backward(
    projected: tl.tensor,
    row_weights: tl.tensor,
    grad_out: tl.tensor,
    grad_projected: tl.tensor,
    grad_weights: tl.tensor,
    rows: int,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows))[:, None]
    weight = tl.load(row_weights + row, row < rows)
    grad_weight = tl.zeros((tile_rows, 1), tl.float32)
    for first in range(0, width, tile_columns):
        column = first + tl.arange(0, tile_columns)[None, :]
        inside, gate_at = (row < rows) & (column < width), row * 2 * width + column
        gate = tl.load(projected + gate_at, inside, 0).to(tl.float32)
        up = tl.load(projected + gate_at + width, inside, 0).to(tl.float32)
        grad = tl.load(grad_out + row * width + column, inside, 0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        slope = sigmoid + silu * (1 - sigmoid)
        tl.store(grad_projected + gate_at, grad * weight * up * slope, inside)
        tl.store(grad_projected + gate_at + width, grad * weight * silu, inside)
        grad_weight += tl.sum(grad * silu * up, 1, keep_dims=True)
    tl.store(grad_weights + row, grad_weight, row < rows)

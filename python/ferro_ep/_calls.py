"""The calls of the native interface as functions of tensors and numbers, without gradients.

These are the bodies of the operators in `torch.ops.ferro_ep`. An operator takes no objects, so a
buffer's plan layout goes by its key, and a plan by its memory. The sizes of the outputs are
arguments too, because the compiler's cache knows nothing of what a key stands for.
"""

import itertools
import math
import weakref

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep.errors import InvalidArgumentError

# As a row count: wait until it is known.
EXACT = -1

_layouts: "weakref.WeakValueDictionary[int, _native.PlanLayout]" = weakref.WeakValueDictionary()
_keys = itertools.count()


def register(layout: _native.PlanLayout) -> int:
    """Returns its key."""
    key = next(_keys)
    _layouts[key] = layout
    return key


def dispatch(
    x: Tensor, topk_idx: Tensor, weights: Tensor | None, key: int, rows: int, plan_words: int
) -> tuple[Tensor, Tensor]:
    out, plan = dispatch_on(find(key), x, topk_idx, weights, rows)
    return out, plan.memory


def dispatch_on(
    layout: _native.PlanLayout, x: Tensor, topk_idx: Tensor, weights: Tensor | None, rows: int
) -> tuple[Tensor, _native.Plan]:
    if rows != EXACT:
        out, _, plan, _ = _native.dispatch(layout, x, topk_idx, weights, rows)
    else:
        out, _, plan = _native.dispatch_exact(layout, x, topk_idx, weights)
    return out, plan


def dispatch_fp8(
    x: Tensor,
    topk_idx: Tensor,
    weights: Tensor | None,
    key: int,
    rows: int,
    plan_words: int,
    scale_format: str,
    scales: Tensor | None,
    global_scale: Tensor | None,
    tiled: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """With `scales`, `x` is quantized already."""
    layout, quantize = find(key), scale_format if scales is None else None
    if rows != EXACT:
        out, scales, plan, _ = _native.dispatch(
            layout,
            x,
            topk_idx,
            weights,
            rows,
            scales,
            quantize,
            global_scale=global_scale,
            tiled=tiled,
        )
    else:
        out, scales, plan = _native.dispatch_exact(
            layout,
            x,
            topk_idx,
            weights,
            scales,
            quantize=quantize,
            global_scale=global_scale,
            tiled=tiled,
        )
    assert scales is not None
    return out, scales, plan.memory


def placeholder(x: Tensor, memory: Tensor, key: int, rows: int) -> Tensor:
    """Zeros that take no memory. The other arguments are here only for the gradient of `x`."""
    return x.new_zeros(1).as_strided((rows, x.shape[1]), (0, 0))


def row_weights(memory: Tensor, weights: Tensor | None, key: int, shape: list[int]) -> Tensor:
    """`weights` are here only to get a gradient."""
    table = memory.view(torch.float32)[find(key).weights]
    return table[: math.prod(shape)].view(shape).clone()


def dispatch_planned(x: Tensor, memory: Tensor, key: int, rows: int) -> Tensor:
    return _native.dispatch_planned(_plan(key, memory, x.shape[0]), x, rows)[0]


def combine(
    rows: Tensor, memory: Tensor, weights: Tensor | None, key: int, tokens: int, topk: int | None
) -> Tensor:
    """`topk` is the width of the plan's weights, or `None` for a sum without them.

    `weights` are here only to get a gradient.
    """
    plan = _plan(key, memory, tokens)
    return _native.combine(plan, rows, "plain" if topk is None else "weighted")[0]


def combine_backward(
    grad: Tensor, rows: Tensor, memory: Tensor, key: int, topk: int
) -> tuple[Tensor, Tensor]:
    return _native.combine_backward(_plan(key, memory, grad.shape[0]), grad, rows)


def combine_weights(values: Tensor, memory: Tensor, key: int, tokens: int, topk: int) -> Tensor:
    return _native.combine_weights(_plan(key, memory, tokens), values)


def _plan(key: int, memory: Tensor, tokens: int) -> _native.Plan:
    return _native.Plan(find(key), memory, tokens)


def find(key: int) -> _native.PlanLayout:
    try:
        return _layouts[key]
    except KeyError:
        raise InvalidArgumentError("the buffer is gone; keep it until after backward") from None

"""The calls as operators, for `torch.compile`, dispatch modes and tensor subclasses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ferro_ep import _calls, _gradients, _native, _overflow
from ferro_ep._shared_memory import round_up
from ferro_ep._torch_compat import declare_side_effect, is_traced


def _define(body: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    operator = torch.library.custom_op(f"ferro_ep::{body.__name__}", body, mutates_args=())
    operator.register_fake(fake)
    return operator


def _fake_dispatch(
    x: Tensor, topk_idx: Tensor, weights: Tensor | None, key: int, rows: int, plan_words: int
) -> tuple[Tensor, Tensor]:
    return x.new_empty(rows, x.shape[1]), x.new_empty(plan_words, dtype=torch.int32)


def _fake_dispatch_fp8(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *common, scale_format, scales, _, tiled = arguments
    out, memory = _fake_dispatch(*common)
    rows, hidden = out.shape
    scale_rows = round_up(rows, _native.TILE_ROWS) if tiled else rows
    if scales is not None:
        return out, scales.new_empty(scale_rows, scales.shape[1]), memory
    (dtype, columns), (scale_dtype, scale_columns) = _native.quantized_row(
        int(hidden), scale_format
    )
    scales = out.new_empty(scale_rows, scale_columns, dtype=scale_dtype)
    return out.new_empty(rows, columns, dtype=dtype), scales, memory


def _fake_drop_overflow(topk_idx: Tensor, key: int) -> Tensor:
    return topk_idx.new_empty(topk_idx.shape, dtype=torch.int64)


def _fake_row_weights(memory: Tensor, weights: Tensor | None, key: int, shape: list[int]) -> Tensor:
    return memory.new_empty(shape, dtype=torch.float32)


def _fake_combine_weights(
    values: Tensor, memory: Tensor, key: int, tokens: int, topk: int
) -> Tensor:
    return values.new_empty(tokens, topk)


def _fake_dispatch_planned(x: Tensor, memory: Tensor, key: int, rows: int) -> Tensor:
    return x.new_empty(rows, x.shape[1])


def _fake_combine(
    rows: Tensor, memory: Tensor, weights: Tensor | None, key: int, tokens: int, topk: int | None
) -> Tensor:
    return rows.new_empty(tokens, rows.shape[1])


def _fake_combine_backward(
    grad: Tensor, rows: Tensor, memory: Tensor, key: int, topk: int
) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), grad.new_empty(grad.shape[0], topk, dtype=torch.float32)


dispatch = _define(_calls.dispatch, _fake_dispatch)
dispatch_fp8 = _define(_calls.dispatch_fp8, _fake_dispatch_fp8)
combine = _define(_calls.combine, _fake_combine)
drop_overflow = _define(_overflow.drop_overflow, _fake_drop_overflow)
placeholder = _define(_calls.placeholder, _calls.placeholder)
row_weights = _define(_calls.row_weights, _fake_row_weights)
_define(_calls.combine_weights, _fake_combine_weights)
_define(_calls.dispatch_planned, _fake_dispatch_planned)
_define(_calls.combine_backward, _fake_combine_backward)


# The calls themselves cannot have a side effect: the compiler could then not recompute them for
# activation checkpointing. So an operator that has one, and does nothing, reads their results.
_library = torch.library.Library("ferro_ep", "FRAGMENT")
_library.define("keep(Tensor result) -> ()")
_library.impl("keep", lambda result: None, "CompositeExplicitAutograd")
declare_side_effect("ferro_ep::keep", _library)


def keep(result: Tensor) -> Tensor:
    """Keeps a compiler from removing a call whose result is unused: the other ranks wait for it."""
    if is_traced(result):
        torch.ops.ferro_ep.keep(result.detach())
    return result


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _gradients.save_dispatch(ctx, inputs[3], output[1], inputs[0].shape[0])


def _dispatch_backward(ctx: Any, grad: Tensor, _: object) -> tuple[Tensor | None, ...]:
    return _gradients.dispatch_gradient(ctx, grad), *[None] * 5


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, memory, weights, key, _, topk = inputs
    _gradients.save_combine(ctx, key, memory, rows, weights, topk)


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_rows, grad_weights = _gradients.combine_gradients(ctx, grad)
    return grad_rows, None, grad_weights, None, None, None


def _save_placeholder(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, memory, key, _ = inputs
    _gradients.save_dispatch(ctx, key, memory, x.shape[0])


def _placeholder_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gradients.dispatch_gradient(ctx, grad), None, None, None


def _save_row_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    memory, weights, key, _ = inputs
    ctx.call = key, tuple(weights.shape)
    ctx.save_for_backward(memory)


def _row_weights_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, _gradients.row_weights_gradient(ctx, grad), None, None


placeholder.register_autograd(_placeholder_backward, setup_context=_save_placeholder)
row_weights.register_autograd(_row_weights_backward, setup_context=_save_row_weights)
dispatch.register_autograd(_dispatch_backward, setup_context=_save_dispatch)
combine.register_autograd(_combine_backward, setup_context=_save_combine)

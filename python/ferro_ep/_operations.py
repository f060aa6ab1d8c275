"""Dispatch and combine as functions of tensors, with their gradients.

Each is a plain function, which eager code calls for its low overhead, and an operator of the same
name for `torch.compile`. Operators take only tensors and numbers, so a buffer goes by its key, and
the sizes of the outputs are arguments: the compiler's cache knows nothing of what a key stands for.
"""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ferro_ep import _native
from ferro_ep._engine import Engine, matrix_shape, table
from ferro_ep.errors import InvalidArgumentError

# As a row count: wait until it is known.
EXACT = -1
FP8_BLOCK = 128

_endpoints: "weakref.WeakValueDictionary[int, Endpoint]" = weakref.WeakValueDictionary()
_keys = itertools.count()


class Endpoint:
    """An engine and the shape of its plans."""

    def __init__(self, engine: Engine, spec: _native.Spec) -> None:
        self.engine, self.spec, self.key = engine, spec, next(_keys)
        _endpoints[self.key] = self


def _find(key: int) -> Endpoint:
    try:
        return _endpoints[key]
    except KeyError:
        raise InvalidArgumentError("the buffer is gone; keep it until after backward") from None


def _routed(key: int, memory: Tensor, tokens: int) -> tuple[Engine, _native.Plan]:
    end = _find(key)
    return end.engine, _native.Plan(end.engine.native, end.spec, memory, tokens)


def scale_layout(hidden: int, scale_format: str) -> tuple[int, torch.dtype]:
    """The columns and type of the scales that quantising gives."""
    if scale_format == "ue8m0":
        return -(-hidden // (4 * FP8_BLOCK)), torch.int32
    return -(-hidden // FP8_BLOCK), torch.float32


def _wait_for_rows(
    engine: Engine, plan: _native.Plan, x: Tensor, topk_idx: Tensor, weights: Tensor | None
) -> int:
    engine.check_rows(x, plan.tokens)
    engine.bad_ids.hold(_native.route, engine.native, plan, topk_idx, weights)
    engine.bad_ids.hold(engine.native.synchronize)
    return int(table(plan, "row_count"))


def dispatch(
    x: Tensor, topk_idx: Tensor, weights: Tensor | None, key: int, rows: int, plan_words: int
) -> tuple[Tensor, Tensor]:
    end = _find(key)
    engine, hidden = end.engine, matrix_shape("x", x)[1]
    plan = engine.new_plan(end.spec, matrix_shape("topk_idx", topk_idx)[0])
    if rows == EXACT:
        out = engine.heap.empty(_wait_for_rows(engine, plan, x, topk_idx, weights), hidden, x.dtype)
        _native.dispatch(engine.native, plan, None, None, x, out)
        engine.bad_ids.release()
    else:
        out = engine.heap.empty(rows, hidden, x.dtype)
        _native.dispatch(engine.native, plan, topk_idx, weights, x, out)
    return out, plan.memory


def dispatch_fp8(
    x: Tensor,
    topk_idx: Tensor,
    weights: Tensor | None,
    key: int,
    rows: int,
    plan_words: int,
    scale_format: str,
) -> tuple[Tensor, Tensor, Tensor]:
    end = _find(key)
    engine, hidden = end.engine, matrix_shape("x", x)[1]
    plan = engine.new_plan(end.spec, matrix_shape("topk_idx", topk_idx)[0])
    out = engine.heap.empty(rows, hidden, torch.float8_e4m3fn)
    scales = engine.heap.empty(rows, *scale_layout(hidden, scale_format))
    _native.dispatch(engine.native, plan, topk_idx, weights, x, out, None, scales, scale_format)
    return out, scales, plan.memory


def combine(rows: Tensor, memory: Tensor, weights: Tensor | None, key: int, tokens: int) -> Tensor:
    """`weights` are those that the plan holds already. They are here to get a gradient."""
    engine, plan = _routed(key, memory, tokens)
    out = engine.empty(tokens, matrix_shape("rows", rows)[1], rows.dtype)
    _native.combine(engine.native, plan, rows, out, "plain" if weights is None else "weighted")
    return out


def redispatch(x: Tensor, memory: Tensor, key: int, rows: int) -> Tensor:
    engine, plan = _routed(key, memory, x.shape[0])
    out = engine.heap.empty(rows, x.shape[1], x.dtype)
    _native.dispatch(engine.native, plan, None, None, x, out)
    return out


def combine_backward(
    grad: Tensor, rows: Tensor, memory: Tensor, key: int, topk: int
) -> tuple[Tensor, Tensor]:
    engine, plan = _routed(key, memory, grad.shape[0])
    grad_rows = engine.heap.empty(rows.shape[0], rows.shape[1], rows.dtype)
    grad_weights = engine.empty(grad.shape[0], topk, torch.float32)
    _native.combine_backward(engine.native, plan, grad, rows, grad_rows, grad_weights)
    return grad_rows, grad_weights


def _operator(function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    operator = torch.library.custom_op(f"ferro_ep::{function.__name__}", function, mutates_args=())
    operator.register_fake(fake)
    return operator


def _fake_dispatch(
    x: Tensor, topk_idx: Tensor, weights: Tensor | None, key: int, rows: int, plan_words: int
) -> tuple[Tensor, Tensor]:
    return x.new_empty(rows, x.shape[1]), x.new_empty(plan_words, dtype=torch.int32)


def _fake_dispatch_fp8(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, memory = _fake_dispatch(*arguments[:-1])
    columns, dtype = scale_layout(out.shape[1], arguments[-1])
    return out.to(torch.float8_e4m3fn), out.new_empty(out.shape[0], columns, dtype=dtype), memory


dispatch_operator = _operator(dispatch, _fake_dispatch)
dispatch_fp8_operator = _operator(dispatch_fp8, _fake_dispatch_fp8)
combine_operator = _operator(
    combine, lambda rows, memory, weights, key, tokens: rows.new_empty(tokens, rows.shape[1])
)
_redispatch_operator = _operator(
    redispatch, lambda x, memory, key, rows: x.new_empty(rows, x.shape[1])
)
_combine_backward_operator = _operator(
    combine_backward,
    lambda grad, rows, memory, key, topk: (
        rows.new_empty(rows.shape),
        grad.new_empty(grad.shape[0], topk, dtype=torch.float32),
    ),
)

# A plan is saved as a tensor, so that checkpointing drops it and routes again.


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.tokens, ctx.key = inputs[0].shape[0], inputs[3]
    ctx.save_for_backward(output[1])


def _dispatch_gradients(
    combine: Callable[..., Tensor], ctx: Any, grad: Tensor, _: object
) -> tuple[Tensor | None, ...]:
    (memory,) = ctx.saved_tensors
    return combine(grad.contiguous(), memory, None, ctx.key, ctx.tokens), *[None] * 5


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, memory, weights, ctx.key, _ = inputs
    ctx.rows, ctx.topk = rows.shape[0], None if weights is None else weights.shape[1]
    ctx.save_for_backward(memory, None if weights is None else rows)


def _combine_gradients(
    unweighted: Callable[..., Tensor],
    weighted: Callable[..., tuple[Tensor, Tensor]],
    ctx: Any,
    grad: Tensor,
) -> tuple[Tensor | None, ...]:
    memory, rows = ctx.saved_tensors
    if rows is None:
        return unweighted(grad.contiguous(), memory, ctx.key, ctx.rows), *[None] * 4
    grad_rows, grad_weights = weighted(grad.contiguous(), rows, memory, ctx.key, ctx.topk)
    return grad_rows, None, grad_weights, None, None


dispatch_operator.register_autograd(
    partial(_dispatch_gradients, combine_operator), setup_context=_save_dispatch
)
combine_operator.register_autograd(
    partial(_combine_gradients, _redispatch_operator, _combine_backward_operator),
    setup_context=_save_combine,
)


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = dispatch(*inputs)
        _save_dispatch(ctx, inputs, output)
        ctx.keep_alive = _find(ctx.key)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _dispatch_gradients(combine, ctx, *grads)


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = combine(*inputs)
        _save_combine(ctx, inputs, output)
        ctx.keep_alive = _find(ctx.key)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _combine_gradients(redispatch, combine_backward, ctx, *grads)

"""Dispatch and combine as operators with gradients, for `torch.compile`.

Operators take only tensors and numbers, so a buffer goes by its key, and the sizes of the outputs
are arguments: the compiler's cache knows nothing of what a key stands for.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ferro_ep._endpoint import Endpoint, scale_layout
from ferro_ep.errors import InvalidArgumentError

_endpoints: "weakref.WeakValueDictionary[int, Endpoint]" = weakref.WeakValueDictionary()
_keys = itertools.count()


def register(endpoint: Endpoint) -> int:
    """Returns its key."""
    key = next(_keys)
    _endpoints[key] = endpoint
    return key


def _find(key: int) -> Endpoint:
    try:
        return _endpoints[key]
    except KeyError:
        raise InvalidArgumentError("the buffer is gone; keep it until after backward") from None


def _operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    def define(function: Callable[..., Any]) -> Any:
        name = f"ferro_ep::{function.__name__}"
        operator = torch.library.custom_op(name, function, mutates_args=())
        operator.register_fake(fake)
        return operator

    return define


def _fake_dispatch(
    x: Tensor, topk_idx: Tensor, weights: Tensor | None, key: int, rows: int, plan_words: int
) -> tuple[Tensor, Tensor]:
    return x.new_empty(rows, x.shape[1]), x.new_empty(plan_words, dtype=torch.int32)


def _fake_dispatch_fp8(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, memory = _fake_dispatch(*arguments[:-1])
    columns, dtype = scale_layout(out.shape[1], arguments[-1])
    return out.to(torch.float8_e4m3fn), out.new_empty(out.shape[0], columns, dtype=dtype), memory


def _fake_combine_backward(
    grad: Tensor, rows: Tensor, memory: Tensor, key: int, topk: int
) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), grad.new_empty(grad.shape[0], topk, dtype=torch.float32)


@_operator(_fake_dispatch)
def dispatch(
    x: Tensor, topk_idx: Tensor, weights: Tensor | None, key: int, rows: int, plan_words: int
) -> tuple[Tensor, Tensor]:
    out, _, memory, _ = _find(key).dispatch(x, topk_idx, weights, rows)
    return out, memory


@_operator(_fake_dispatch_fp8)
def dispatch_fp8(
    x: Tensor,
    topk_idx: Tensor,
    weights: Tensor | None,
    key: int,
    rows: int,
    plan_words: int,
    scale_format: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return _find(key).dispatch_fp8(x, topk_idx, weights, rows, scale_format)[:3]


@_operator(lambda rows, memory, weights, key, tokens: rows.new_empty(tokens, rows.shape[1]))
def combine(rows: Tensor, memory: Tensor, weights: Tensor | None, key: int, tokens: int) -> Tensor:
    """`weights` are those that the plan holds already. They are here to get a gradient."""
    return _find(key).combine(rows, memory, tokens, weights is not None)


@_operator(lambda x, memory, key, rows: x.new_empty(rows, x.shape[1]))
def redispatch(x: Tensor, memory: Tensor, key: int, rows: int) -> Tensor:
    return _find(key).redispatch(x, memory, rows)


@_operator(_fake_combine_backward)
def combine_backward(
    grad: Tensor, rows: Tensor, memory: Tensor, key: int, topk: int
) -> tuple[Tensor, Tensor]:
    return _find(key).combine_backward(grad, rows, memory)


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.tokens, ctx.key = inputs[0].shape[0], inputs[3]
    ctx.save_for_backward(output[1])


def _dispatch_gradients(ctx: Any, grad: Tensor, _: object) -> tuple[Tensor | None, ...]:
    (memory,) = ctx.saved_tensors
    return combine(grad.contiguous(), memory, None, ctx.key, ctx.tokens), *[None] * 5


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, memory, weights, ctx.key, _ = inputs
    ctx.rows, ctx.topk = rows.shape[0], None if weights is None else weights.shape[1]
    ctx.save_for_backward(memory, None if weights is None else rows)


def _combine_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    memory, rows = ctx.saved_tensors
    if rows is None:
        return redispatch(grad.contiguous(), memory, ctx.key, ctx.rows), *[None] * 4
    grad_rows, grad_weights = combine_backward(grad.contiguous(), rows, memory, ctx.key, ctx.topk)
    return grad_rows, None, grad_weights, None, None


dispatch.register_autograd(_dispatch_gradients, setup_context=_save_dispatch)
combine.register_autograd(_combine_gradients, setup_context=_save_combine)

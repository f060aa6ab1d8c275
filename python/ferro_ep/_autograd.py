"""Dispatch and combine with their gradients, for eager code.

Autograd spends time on every tensor that it sees, so those without a gradient travel in tuples.
A plan is saved as a tensor, so that checkpointing drops it and routes again.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd.function import Function, once_differentiable

from ferro_ep._endpoint import Endpoint
from ferro_ep.errors import UnsupportedError


class Dispatch(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, rest: tuple[Endpoint, Tensor, Tensor | None, int]
    ) -> tuple[Tensor, tuple[Tensor, int]]:
        end, topk_idx, weights, rows = rest
        out, _, memory, tokens = end.dispatch(x, topk_idx, weights, rows)
        ctx.call = end, tokens
        ctx.save_for_backward(memory)
        return out, (memory, tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, None]:
        (end, tokens), (memory,) = ctx.call, ctx.saved_tensors
        return end.combine(grads[0].contiguous(), memory, tokens, False), None


class Combine(Function):
    """`weights` are those that the plan holds already. They are here to get a gradient."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor | None, rest: tuple[Endpoint, Tensor, int]
    ) -> Tensor:
        end, memory, tokens = rest
        out = end.combine(rows, memory, tokens, weights is not None)
        if weights is None:
            ctx.call = end, rows.shape[0]
            ctx.save_for_backward(memory)
        else:
            ctx.call = end, None
            ctx.save_for_backward(memory, rows)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, Tensor | None, None]:
        (end, row_count), (memory, *rows) = ctx.call, ctx.saved_tensors
        if not rows:
            return end.redispatch(grads[0].contiguous(), memory, row_count), None, None
        grad_rows, grad_weights = end.combine_backward(grads[0].contiguous(), rows[0], memory)
        return grad_rows, grad_weights, None


def _applied(function: type[Function]) -> Callable[..., Any]:
    """`function.apply` without its Python part, which serves only `torch.func` and is slow."""
    apply = super(Function, function).apply  # type: ignore[misc]

    def run(*inputs: Any) -> Any:
        if _are_functorch_transforms_active():
            raise UnsupportedError("torch.func cannot transform this call; use torch.autograd")
        return apply(*inputs)

    return run


dispatch, combine = _applied(Dispatch), _applied(Combine)

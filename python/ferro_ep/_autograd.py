"""Dispatch and combine for eager autograd, at a fraction of an operator's cost.

Autograd spends time on every tensor that it sees, so those without a gradient travel in tuples.
Each context holds the plan layout, so that the buffer lives until the backward pass.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import Function

from ferro_ep import _calls, _gradients, _native
from ferro_ep._pending import Pending, Start, with_gradients
from ferro_ep._torch_compat import bare_apply


class Dispatch(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, rest: tuple[_native.PlanLayout, int, Tensor, Tensor | None, int]
    ) -> tuple[Tensor, _native.Plan]:
        ctx.layout, key, topk_idx, weights, rows = rest
        out, plan = _calls.dispatch_on(ctx.layout, x, topk_idx, weights, rows)
        _gradients.save_dispatch(ctx, key, plan.memory, plan.tokens)
        return out, plan

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, None]:
        return _gradients.dispatch_gradient(ctx, grads[0]), None


class Combine(Function):
    """The plan holds the weights already. `weights` are here only to get a gradient."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor | None, rest: tuple[_native.Plan, int, int | None]
    ) -> Tensor:
        plan, key, topk = rest
        out = _native.combine(plan, rows, "plain" if topk is None else "weighted")[0]
        ctx.layout = plan.layout
        _gradients.save_combine(ctx, key, plan.memory, rows, weights, topk)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, Tensor | None, None]:
        return *_gradients.combine_gradients(ctx, grads[0]), None


dispatch, combine = bare_apply(Dispatch), bare_apply(Combine)


def start_dispatch(
    x: Tensor, layout: _native.PlanLayout, key: int, memory: Tensor, start: Start
) -> Callable[[Tensor], Tensor]:
    """The first node of a dispatch that is made without gradients: see `with_gradients`."""

    def save(ctx: Any) -> None:
        ctx.layout = layout
        _gradients.save_dispatch(ctx, key, memory, x.shape[0])

    def start_gradients(ctx: Any, grad: Tensor) -> Pending[tuple[Tensor | None, ...]]:
        return _gradients.start_dispatch_gradient(start, ctx, grad)._then(lambda grad: (grad,))

    return with_gradients((x,), save, start_gradients)


def start_combine(
    rows: Tensor,
    weights: Tensor | None,
    topk: int | None,
    layout: _native.PlanLayout,
    key: int,
    memory: Tensor,
    start: Start,
) -> Callable[[Tensor], Tensor]:
    """The first node of a combine that is made without gradients: see `with_gradients`."""

    def save(ctx: Any) -> None:
        ctx.layout = layout
        _gradients.save_combine(ctx, key, memory, rows, weights, topk)

    def start_gradients(ctx: Any, grad: Tensor) -> Pending[Any]:
        return _gradients.start_combine_gradients(start, ctx, grad)

    return with_gradients((rows, weights), save, start_gradients)

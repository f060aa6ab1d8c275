"""What dispatch and combine save, and their gradients. Eager code and the operators share these.

A plan is saved as a tensor, so that checkpointing drops it and routes again.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.function import Function

from ferro_ep import _calls
from ferro_ep._pending import Pending, Start, in_order
from ferro_ep._tensors import refuse_transforms
from ferro_ep._torch_compat import in_func_transform, is_plain_eager
from ferro_ep.errors import UnsupportedError


def save_dispatch(ctx: Any, key: int, memory: Tensor, tokens: int) -> None:
    ctx.call = key, tokens
    ctx.save_for_backward(memory)


def dispatch_gradient(ctx: Any, grad: Tensor) -> Tensor:
    """The gradient of `x`. The weights get theirs from combine, or from the rows' weights."""
    return start_dispatch_gradient(in_order, ctx, grad).finish()


def start_dispatch_gradient(start: Start, ctx: Any, grad: Tensor) -> Pending[Tensor]:
    (key, tokens), (memory,) = ctx.call, ctx.saved_tensors
    combine = _calls_for(grad).combine
    return start(grad.device, lambda: _run(combine, None, grad, memory, None, key, tokens, None))


def row_weights_gradient(ctx: Any, grad: Tensor) -> Tensor:
    """The gradient of dispatch's weights. `ctx.call` has the key and their shape."""
    (key, (tokens, topk)), (memory,) = ctx.call, ctx.saved_tensors
    combine = _calls_for(grad).combine_weights
    grad_weights: Tensor = _run(combine, None, grad, memory, key, tokens, topk)
    return grad_weights


def save_combine(
    ctx: Any, key: int, memory: Tensor, rows: Tensor, weights: Tensor | None, topk: int | None
) -> None:
    """`topk` is `None` for a sum without weights. Only the weights' gradient needs the rows."""
    ctx.call = key, rows.shape[0], topk, weights
    ctx.save_for_backward(memory, None if weights is None else rows)


def combine_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    """The gradients of the rows and of the weights."""
    return start_combine_gradients(in_order, ctx, grad).finish()


def start_combine_gradients(
    start: Start, ctx: Any, grad: Tensor
) -> Pending[tuple[Tensor, Tensor | None]]:
    (key, row_count, topk, weights), (memory, rows) = ctx.call, ctx.saved_tensors
    calls = _calls_for(grad)
    if weights is not None:
        arguments = (calls.combine_backward, weights, grad, rows, memory, key, topk)
        return start(grad.device, lambda: _run(*arguments))

    def weighted(grad_rows: Tensor) -> tuple[Tensor, None]:
        if topk is not None:
            grad_rows.mul_(calls.row_weights(memory, None, key, [row_count, 1]))
        return grad_rows, None

    sent = start(
        grad.device, lambda: _run(calls.dispatch_planned, None, grad, memory, key, row_count)
    )
    return sent._then(weighted)


def _run(call: Callable[..., Any], weights: Tensor | None, *arguments: Any) -> Any:
    """Makes a call of the backward pass. Its result also depends on the plan's `weights`."""
    if is_grad_enabled():
        return _FirstDerivative.apply(call, weights, *arguments)  # type: ignore[no-untyped-call]
    return call(*arguments)


class _FirstDerivative(Function):
    """Under `create_graph`, ties a gradient to all that it depends on, to refuse its derivative.

    `once_differentiable` ties it to nothing, so autograd would leave out its terms with no error.
    """

    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], weights: Tensor | None, *arguments: Any) -> Any:
        return call(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise UnsupportedError(
            "dispatch and combine have no second derivative; detach the gradient that passed "
            "through them, or use finite differences of it"
        )


def _calls_for(grad: Tensor) -> Any:
    """The operators wherever PyTorch must see the call, and else their bodies, which cost less."""
    if type(grad) is Tensor and is_plain_eager() and not in_func_transform():
        return _calls
    if not torch.compiler.is_compiling():
        refuse_transforms(grad)
    return torch.ops.ferro_ep

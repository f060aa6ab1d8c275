"""The experts that `ferro_ep.nn` runs by default: two grouped GEMMs around an activation."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import Function
from torch.compiler import is_compiling
from torch.nn.functional import grouped_mm

from ferro_ep._buffer import Buffer
from ferro_ep._plan import Plan
from ferro_ep._swiglu import swiglu, weighted_swiglu


def mlp(
    buffer: Buffer,
    activation: Callable[[Tensor], Tensor],
    rows: Tensor,
    row_weights: Tensor,
    plan: Plan,
    up: Tensor,
    down: Tensor,
) -> Tensor:
    """Both tensors that peers read, the result and the gradient of `rows`, lie in the heap."""
    offsets = plan.offsets
    if is_compiling():
        projected = grouped_mm(rows, _transposed(up), offs=offsets)
    else:
        projected = _SharingGradient.apply(buffer, rows, up, offsets)  # type: ignore[no-untyped-call]
    # The compiler fuses these steps by itself.
    if activation is swiglu and rows.is_cuda and not is_compiling():
        inner = weighted_swiglu(projected, row_weights)
    else:
        inner = activation(projected) * row_weights.to(rows.dtype)
    with buffer.shared_memory():
        return grouped_mm(inner, _transposed(down), offs=offsets)


def _transposed(weight: Tensor) -> Tensor:
    # Some backends of the compiler would save the result of `mT`, and with it the replicas.
    return weight.permute(0, 2, 1)


class _SharingGradient(Function):
    """A grouped linear layer that allocates the gradient of its input in the heap."""

    @staticmethod
    def forward(ctx: Any, buffer: Buffer, rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
        _, needs_rows, needs_weight, _ = ctx.needs_input_grad
        ctx.buffer = buffer
        ctx.save_for_backward(
            rows if needs_weight else None, weight if needs_rows else None, offsets
        )
        return grouped_mm(rows, weight.mT, offs=offsets)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, Tensor | None, Tensor | None, None]:
        (rows, weight, offsets), grad = ctx.saved_tensors, grads[0].contiguous()
        grad_weight = None if rows is None else grouped_mm(grad.mT, rows, offs=offsets)
        with ctx.buffer.shared_memory():
            grad_rows = None if weight is None else grouped_mm(grad, weight, offs=offsets)
        return None, grad_rows, grad_weight, None

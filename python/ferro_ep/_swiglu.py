"""SwiGLU times each row's weight. On a GPU, each pass of it is one kernel."""

from typing import Any

from torch import Tensor
from torch.library import custom_op
from torch.nn.functional import silu


def swiglu(projected: Tensor) -> Tensor:
    """The first half of the columns is the gate."""
    gate, up = projected.chunk(2, 1)
    return silu(gate) * up


@custom_op("ferro_ep::weighted_swiglu", mutates_args=())
def weighted_swiglu(projected: Tensor, row_weights: Tensor) -> Tensor:
    """Computes in float32, and saves only its arguments."""
    # Only PyTorch's builds for GPUs bring Triton.
    from ferro_ep import _swiglu_kernels as kernels

    out = _empty_result(projected, row_weights)
    kernels.launch(kernels.forward, out.shape, projected, row_weights, out)
    return out


@custom_op("ferro_ep::weighted_swiglu_backward", mutates_args=())
def _backward(projected: Tensor, row_weights: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    from ferro_ep import _swiglu_kernels as kernels

    grads = _empty_gradients(projected, row_weights, grad)
    kernels.launch(kernels.backward, grad.shape, projected, row_weights, grad, *grads)
    return grads


def _empty_result(projected: Tensor, row_weights: Tensor) -> Tensor:
    return projected.new_empty(projected.shape[0], projected.shape[1] // 2)


def _empty_gradients(projected: Tensor, row_weights: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return projected.new_empty(projected.shape), row_weights.new_empty(row_weights.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


weighted_swiglu.register_fake(_empty_result)
_backward.register_fake(_empty_gradients)
weighted_swiglu.register_autograd(
    lambda ctx, grad: _backward(*ctx.saved_tensors, grad), setup_context=_save
)

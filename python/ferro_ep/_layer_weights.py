"""The experts' weights during one call of `ferro_ep.nn.ExpertParallel`, and their gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from ferro_ep import _gradients
from ferro_ep._balancer import Balancer
from ferro_ep._torch_compat import has_saved_tensor_hooks, is_plain_eager


def scale_gradient(weight: Tensor, factor: float) -> Tensor:
    """`weight`, whose gradient is multiplied by `factor`."""
    if factor == 1 or not weight.requires_grad:
        return weight
    return _ScaleGradient.apply(weight, factor)  # type: ignore[no-untyped-call, no-any-return]


class _ScaleGradient(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, None]:
        return grads[0] * ctx.factor, None


class Replicated:
    """A rank's weights followed by its spares', as a grouped GEMM takes them.

    They have no memory between the forward and the backward pass, which copies them again. So all
    layers share the memory of one. With `in_place`, their gradients are summed where they are, so
    nothing else may use those.
    """

    def __init__(
        self, balancer: Balancer, mapping: Tensor, own: list[Tensor], factor: float, in_place: bool
    ) -> None:
        self._balancer, self._mapping, self._own, self._in_place = balancer, mapping, own, in_place
        self.weights = [self._replicate(weight, factor) for weight in own]

    def release_until_backward(self, result: Tensor) -> Tensor:
        """Frees the weights until the gradient of `result`, which this returns, is computed."""
        # A compiler or a hook decides for itself what becomes of the tensors that are saved.
        if not (result.requires_grad and is_plain_eager()) or has_saved_tensor_hooks():
            return result
        tensors = (tensor.detach() for tensor in (self._mapping, *self._own, *self.weights))
        return _Release.apply(self._balancer, result, *tensors)  # type: ignore[no-untyped-call, no-any-return]

    def _replicate(self, own: Tensor, factor: float) -> Tensor:
        balancer, mapping = self._balancer, self._mapping
        weight: Tensor
        if is_plain_eager():
            weight = _Replicate.apply(balancer, own, mapping, factor, self._in_place)  # type: ignore[no-untyped-call]
        elif is_compiling():
            own = scale_gradient(own, factor)
            weight = checkpoint(balancer.replicate, own, mapping, use_reentrant=False)
        else:
            weight = balancer.replicate(scale_gradient(own, factor), mapping)
        return weight


def _fill(balancer: Balancer, weight: Tensor, own: Tensor, mapping: Tensor) -> None:
    first, spares = weight[: len(own)], weight[len(own) :]
    balancer.copy_weights(first.copy_(own), spares, mapping)


class _Replicate(Function):
    """`Balancer.replicate`, in memory that can be freed, and with the scaling in the same pass."""

    @staticmethod
    def forward(
        ctx: Any, balancer: Balancer, own: Tensor, mapping: Tensor, factor: float, in_place: bool
    ) -> Tensor:
        weight = own.new_empty(len(own) + mapping.shape[1], *own.shape[1:])
        _fill(balancer, weight, own, mapping)
        ctx.balancer, ctx.factor, ctx.count, ctx.in_place = balancer, factor, len(own), in_place
        ctx.save_for_backward(mapping)
        return weight

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, Tensor, None, None, None]:
        def summed(grad: Tensor) -> Tensor:
            own, spares = grad.tensor_split([ctx.count])
            if not ctx.in_place:
                own, spares = own * ctx.factor, spares * ctx.factor
            own = own.contiguous()
            ctx.balancer.sum_gradients(own, spares, *ctx.saved_tensors)
            return own * float(ctx.factor) if ctx.in_place else own

        return None, _gradients._run(summed, None, grads[0]), None, None, None


class _Release(Function):
    """Takes the result, the mapping, each of the own weights, and then each replicated one."""

    @staticmethod
    def forward(ctx: Any, balancer: Balancer, result: Tensor, *tensors: Tensor) -> Tensor:
        ctx.balancer = balancer
        ctx.save_for_backward(*tensors)
        for weight in tensors[1 + len(tensors) // 2 :]:
            weight.untyped_storage().resize_(0)
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        mapping, *tensors = ctx.saved_tensors
        count = len(tensors) // 2
        with torch.no_grad():
            for own, weight in zip(tensors[:count], tensors[count:], strict=True):
                weight.untyped_storage().resize_(weight.nbytes)
                # The values are those that were saved, so autograd must not count this change.
                _fill(ctx.balancer, weight.data, own, mapping)
        return None, grads[0], *[None] * (1 + len(tensors))

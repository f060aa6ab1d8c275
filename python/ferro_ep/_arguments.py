"""Brings the arguments of the native buffer's calls into the forms that its paths take."""

from typing import TypeAlias

from torch import Tensor
from torch.compiler import is_compiling

from ferro_ep import _torch_compat
from ferro_ep._engine import as_size
from ferro_ep._tensors import as_global_scale, local, matrix_shape, refuse_transforms
from ferro_ep.errors import InvalidArgumentError

# The last arguments of `_calls.dispatch_fp8`.
Scaling: TypeAlias = tuple[str, Tensor | None, Tensor | None, bool]


def as_place(join: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(join, tuple | list) or len(join) != 2:
        raise InvalidArgumentError(f"join is {join!r}; pass a rank and the number of ranks")
    return as_size("the rank to join as", join[0]), as_size("the number of ranks", join[1])


def as_scaling(
    scale_format: str, scales: Tensor | None, global_scale: Tensor | None, tiled: bool
) -> Scaling:
    if scales is not None:
        scales = local("scales", scales)
        matrix_shape("scales", scales)
    global_scale = as_global_scale(local("global_scale", global_scale))
    return str(scale_format), detached(scales), detached(global_scale), bool(tiled)


def unwrap(
    x: Tensor, topk_idx: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, bool]:
    """Dispatch's local tensors, and whether the call must be an operator."""
    x, topk_idx = local("x", x), local("topk_idx", topk_idx)
    matrix_shape("x", x)
    matrix_shape("topk_idx", topk_idx)
    if weights is not None:
        weights = local("topk_weights", weights)
        matrix_shape("topk_weights", weights)
    return x, topk_idx, weights, must_be_operator(x, topk_idx, weights)


def must_be_operator(*tensors: Tensor | None) -> bool:
    if is_compiling():
        return True
    refuse_transforms(*tensors)
    return _torch_compat.in_dispatch_mode() or any(map(_torch_compat.has_own_dispatch, tensors))


def detached(tensor: Tensor | None) -> Tensor | None:
    """Only `x` gets its gradient from dispatch."""
    return None if tensor is None else tensor.detach()

"""Takes tensors as PyTorch hands them out.

The extension reads plain tensors of any layout. This module unwraps the subclasses that stand for
one, which must happen where autograd can see it.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ferro_ep import _torch_compat
from ferro_ep.errors import InvalidArgumentError, UnsupportedError

# The types that can be summed.
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def local(name: str, tensor: Any) -> Any:
    """This rank's part of a DTensor, or the result of a pending collective; else the argument."""
    if type(tensor) is Tensor or not isinstance(tensor, Tensor):
        return tensor
    # That module is slow to import, and no DTensor exists without it.
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed is not None and isinstance(tensor, distributed.DTensor):
        for placement in tensor.placements:
            if not (placement.is_replicate() or placement.is_shard(0)):
                raise InvalidArgumentError(
                    f"{name} is a DTensor with placements {tensor.placements}, so no rank holds "
                    "complete rows; redistribute it to Shard(0) or Replicate()"
                )
        tensor = tensor.to_local()
    return tensor if torch.compiler.is_compiling() else _torch_compat.awaited(tensor)


def refuse_transforms(*tensors: object) -> None:
    """Refuses the transforms that would lose a call, its derivative or its batch dimension."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise UnsupportedError("torch.jit.trace cannot record this call; use torch.compile")
    if _torch_compat.in_func_transform():
        raise UnsupportedError("torch.func cannot transform this call; use torch.autograd")
    for tensor in tensors:
        if isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise UnsupportedError(
                "forward-mode AD cannot follow this call; use reverse mode, or pass the primal "
                "and the tangent in separate calls"
            )


def required(name: str, tensor: object) -> Tensor:
    """Refuses all but a tensor."""
    if not isinstance(tensor, Tensor):
        raise InvalidArgumentError(f"{name} is a {type(tensor).__name__}; pass a torch.Tensor")
    return tensor


def check_tensor(
    name: str,
    tensor: object,
    device: torch.device | None,
    shape: tuple[int | None, ...],
    dtypes: tuple[torch.dtype, ...] = (),
    *,
    readable: bool = False,
) -> Tensor:
    """Returns the tensor. `None` stands for any device or size.

    One that PyTorch's operators will use must be `readable`, since they crash on a freed one.
    """
    tensor = required(name, tensor)
    if device is not None and tensor.device != device:
        problem = f"is on {tensor.device}; move it to {device}"
    elif dtypes and tensor.dtype not in dtypes:
        problem = f"has type {tensor.dtype}; use {' or '.join(map(str, dtypes))}"
    elif not _fits(tensor.shape, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        problem = f"has shape {list(tensor.shape)}; use [{wanted}]"
    elif readable and is_freed(tensor):
        problem = "has no memory, since its storage was freed; keep it until its last use"
    else:
        return tensor
    raise InvalidArgumentError(f"{name} {problem}")


def is_freed(tensor: Tensor) -> bool:
    has_memory = tensor.is_sparse or tensor.untyped_storage().nbytes()
    return not (has_memory or _torch_compat.is_zero_tensor(tensor)) and tensor.numel() > 0


def matrix_shape(name: str, tensor: Tensor) -> torch.Size:
    """The shape of a two-dimensional tensor. The engine checks the rest."""
    if not isinstance(tensor, Tensor) or tensor.dim() != 2:
        check_tensor(name, tensor, None, (None, None))
    return tensor.shape


def _fits(found: torch.Size, shape: tuple[int | None, ...]) -> bool:
    for size, wanted in zip(found, shape, strict=False):
        if wanted is not None and size != wanted:
            return False
    return len(found) == len(shape)


def as_bytes(rows: Tensor) -> Tensor:
    """A contiguous matrix of any type, viewed as uint8."""
    return rows.view(-1).view(torch.uint8).view(len(rows), rows.shape[1] * rows.element_size())


def as_global_scale(scale: Tensor | None) -> Tensor | None:
    """One element of any shape, as the matrix that the engine reads."""
    if scale is None:
        return None
    if not isinstance(scale, Tensor) or scale.numel() != 1:
        raise InvalidArgumentError(f"the global scale is {scale!r}; pass a tensor of one element")
    return scale.view(1, 1)

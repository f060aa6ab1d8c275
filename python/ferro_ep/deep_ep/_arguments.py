"""The forms that DeepEP's arguments take, and the checks that the engine cannot make for them."""

from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from ferro_ep._engine import as_size
from ferro_ep._tensors import check_tensor
from ferro_ep.errors import InvalidArgumentError, UnsupportedError

Payload: TypeAlias = Tensor | tuple[Tensor, Tensor]
Bias: TypeAlias = Tensor | tuple[Tensor | None, Tensor | None] | None

_Handle = TypeVar("_Handle")


def unpack(x: Payload) -> tuple[Tensor, Tensor | None]:
    return x if isinstance(x, tuple) else (x, None)


def pack(rows: Tensor, scales: Tensor | None) -> Payload:
    return rows if scales is None else (rows, scales)


def unpack_bias(bias: Bias) -> tuple[Tensor | None, Tensor | None]:
    if not isinstance(bias, tuple):
        return bias, None
    if len(bias) != 2:
        raise InvalidArgumentError(f"there are {len(bias)} biases; pass a tensor or a pair")
    return bias


def as_produced(
    rows: Tensor,
    signals: tuple[Tensor | None, Tensor | None],
    block_m: int,
    threshold: int,
    expert_threshold: int,
) -> tuple[Tensor, int, int]:
    """An overlapped combine's `comp_signal` or `src_signals`, as the engine's counters."""
    (experts, capacity, _), (by_block, by_expert) = rows.shape, signals
    if by_block is not None and by_expert is None:
        name, signal, block_rows = "comp_signal", by_block, max(as_size("block_m", block_m), 1)
    elif by_expert is not None and by_block is None:
        name, signal, block_rows, threshold = "src_signals", by_expert, capacity, expert_threshold
    else:
        raise InvalidArgumentError("overlap needs one signal; pass comp_signal or src_signals")
    check_tensor(name, signal, rows.device, (None,), (torch.int32, torch.uint32), readable=True)
    count = experts * -(-capacity // block_rows)
    if len(signal) < count or not (signal.is_contiguous() and rows.is_contiguous()):
        raise InvalidArgumentError(
            f"{name} has {len(signal)} elements; pass {count} or more, and make it and x contiguous"
        )
    if not 0 < threshold < 1 << 32:
        raise InvalidArgumentError(f"the threshold of {name} is {threshold}; use 1 to 2**32 - 1")
    return signal[:count].view(torch.int32).view(experts, -1), block_rows, threshold


def refuse(**options: Any) -> None:
    """Raises if any of these options is in use."""
    for name, value in options.items():
        if isinstance(value, Tensor) or value:
            raise UnsupportedError(f"{name} is not implemented; leave it out")


def check_handle(handle: object, kind: type[_Handle], made_by: str) -> _Handle:
    if not isinstance(handle, kind):
        raise InvalidArgumentError(f"the handle is a {type(handle).__name__}; pass {made_by}'s")
    return handle


def check_weights(weights: object, device: torch.device, shape: tuple[int | None, ...]) -> None:
    """For weights that travel after the rows, when it would be too late to refuse them."""
    weights = check_tensor("topk_weights", weights, device, shape, readable=True)
    if not weights.is_floating_point():
        raise InvalidArgumentError(
            f"topk_weights has type {weights.dtype}; use a floating-point type"
        )


def check_statistics(stats: object, device: torch.device, local_experts: int) -> None:
    name = "cumulative_local_expert_recv_stats"
    stats = check_tensor(name, stats, device, (local_experts,), (torch.int32,), readable=True)
    if stats.is_inference() and not torch.is_inference_mode_enabled():
        raise InvalidArgumentError(
            f"{name} was made in inference mode, and cannot be added to outside it; clone it"
        )

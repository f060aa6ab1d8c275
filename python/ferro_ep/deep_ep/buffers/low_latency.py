"""DeepEP V1's low-latency mode."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._engine import check_tensor, matrix_shape
from ferro_ep._operations import scale_layout
from ferro_ep.deep_ep._arrivals import Arrivals
from ferro_ep.deep_ep._base import BaseBuffer, Payload, pack, refuse
from ferro_ep.deep_ep._exchange import Route, Shape
from ferro_ep.deep_ep.utils.event import EventOverlap
from ferro_ep.errors import InvalidArgumentError, UnsupportedError

Hook: TypeAlias = Callable[[], None] | None


class LowLatencyHandle:
    """Reads as `(src_info, layout_range, capacity, hidden, experts)`, once the rows are there."""

    def __init__(self, route: Route, shape: tuple[int, int, int], topk_idx: Tensor) -> None:
        self._route, self._shape = route, shape
        self._topk_idx, self._version = topk_idx, _version(topk_idx)

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        if index < 2:
            return self._tables[index]
        ranks = self._route.exchange.group.size
        return (self._shape[1] // ranks, self._shape[2], self._shape[0] * ranks)[index - 2]

    @cached_property
    def _tables(self) -> tuple[Tensor, Tensor]:
        arrivals, (experts, capacity, _) = Arrivals(self._route), self._shape
        counts = arrivals.by_expert_and_rank(experts, capacity)
        tokens = arrivals.token_of_row(experts * capacity).view(experts, capacity)
        return tokens, (counts.cumsum(1) - counts) << 32 | counts


class LowLatencyBuffer(BaseBuffer):
    """The low-latency calls of `Buffer`."""

    _combine_input: Tensor | None = None

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """About what top-8 takes. The first dispatch sizes the staging, whatever was given."""
        return 4 * num_max_dispatch_tokens_per_rank * 8 * hidden * 2

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is nothing to clean: the modes share no memory, and flags carry their epoch."""

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **options_of_forks: Any,
    ) -> tuple[Payload, Tensor, LowLatencyHandle, EventOverlap, Hook]:
        """Returns `[local experts, ranks * limit, hidden]` rows, counts, handle, event and hook."""
        refuse(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats, **options_of_forks)
        _check_overlap(async_finish, return_recv_hook)
        (tokens, hidden), topk = matrix_shape("x", x), matrix_shape("topk_idx", topk_idx)[1]
        limit, local = num_max_dispatch_tokens_per_rank, self._local_experts(num_experts)
        stats, capacity = cumulative_local_expert_recv_stats, limit * self._group.size
        if tokens > limit:
            raise InvalidArgumentError(f"{tokens} tokens exceed the limit of {limit}; raise it")
        if use_fp8 and use_ue8m0 and not round_scale:
            raise InvalidArgumentError("UE8M0 holds only powers of two; pass round_scale=True")
        if stats is not None:
            check_tensor("the receive statistics", stats, x.device, (local,), (torch.int32,))
        exchange = self._exchange(x, topk, limit, decodes=True)

        with self._schedule(x.device, async_finish, None) as schedule:
            plan = exchange.plan(Shape(num_experts, topk, True, 1, capacity), tokens, None)
            route, scales, scale_format = Route(exchange, plan, local * capacity), None, None
            out = exchange.empty(route.rows, hidden, torch.float8_e4m3fn if use_fp8 else x.dtype)
            if use_fp8:
                scale_format = (
                    "ue8m0" if use_ue8m0 else "power_of_two" if round_scale else "float32"
                )
                columns, dtype = scale_layout(hidden, scale_format)
                scales = exchange.empty(local * columns, capacity, dtype)
            pending = _native.dispatch(
                *(exchange.native, plan, topk_idx, None, x, out, None, scales, scale_format),
                by_expert=True,
                split=bool(return_recv_hook),
            )
            counts = route.table("counts")
            hook = _hook(route, pending, (x, topk_idx, out, scales), stats)
            event = schedule.finish((x, topk_idx, stats), (out, scales, counts))
        if scales is not None:
            scales = scales.view(local, -1, capacity).transpose(1, 2)
        handle = LowLatencyHandle(route, (local, capacity, hidden), topk_idx)
        return pack(out.view(local, capacity, hidden), scales), counts, handle, event, hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **options_of_forks: Any,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Returns the weighted sums, rounded once, the event and the hook."""
        refuse(use_logfmt=use_logfmt, combine_wait_recv_cost_stats=combine_wait_recv_cost_stats)
        refuse(**options_of_forks)
        _check_overlap(async_finish, return_recv_hook)
        route = _checked(handle)._route
        exchange, tokens, slots = route.exchange, route.plan.tokens, handle._topk_idx.shape
        if zero_copy:
            x = self.get_next_low_latency_combine_buffer(handle)
        check_tensor("x", x, exchange.device, (*handle._shape[:2], None))
        check_tensor("topk_weights", topk_weights, exchange.device, slots, (torch.float32,))
        if not x.is_contiguous():
            raise InvalidArgumentError(f"x has strides {x.stride()}; make it contiguous")

        with self._schedule(x.device, async_finish, None) as schedule:
            weights = topk_weights
            if topk_idx is not handle._topk_idx or _version(topk_idx) != handle._version:
                # Slots may have been switched off since dispatch.
                check_tensor("topk_idx", topk_idx, exchange.device, slots)
                weights = weights.masked_fill(topk_idx < 0, 0)
            if out is None:
                out = exchange.empty(tokens, x.shape[2], x.dtype)
            route.use()
            rows, split = x.flatten(0, 1), bool(return_recv_hook)
            pending = _native.combine(
                exchange.native, route.plan, rows, out, "unsummed", weights, split=split
            )
            hook = _hook(route, pending, (x, weights, out))
            return out, schedule.finish((x, topk_idx, topk_weights, out), (out,)), hook

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """The tensor that a combine with `zero_copy` reads. Combine never copies its input."""
        shape, device = _checked(handle)._shape, handle._route.exchange.device
        held = self._combine_input
        if held is None or held.shape != shape or held.device != device:
            held = self._combine_input = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return held

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        _refuse_masks()

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        _refuse_masks()

    def low_latency_clean_mask_buffer(self) -> None:
        _refuse_masks()


def _refuse_masks() -> NoReturn:
    raise UnsupportedError("masking ranks is not implemented; create a buffer on those that live")


def _hook(
    route: Route,
    pending: _native.Pending | None,
    tensors: tuple[Tensor | None, ...],
    stats: Tensor | None = None,
) -> Hook:
    """What is left of a call, which holds its tensors. Or, if it is whole, finishes it now."""
    if pending is None:
        if stats is not None:
            stats += route.table("counts")
        return None
    stream = torch.cuda.current_stream() if stats is not None and stats.is_cuda else None
    held = [tensors]

    def receive() -> None:
        if held:
            pending.finish(route.exchange.native)
            held.clear()
            if stats is not None:
                with torch.cuda.stream(stream):
                    stats.add_(route.table("counts"))

    return receive


def _check_overlap(async_finish: bool, return_recv_hook: bool) -> None:
    if async_finish and return_recv_hook:
        raise InvalidArgumentError("a call has an event or a hook; ask for only one of them")


def _checked(handle: LowLatencyHandle) -> LowLatencyHandle:
    if not isinstance(handle, LowLatencyHandle):
        kind = type(handle).__name__
        raise InvalidArgumentError(f"the handle is a {kind}; pass low_latency_dispatch's")
    return handle


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version

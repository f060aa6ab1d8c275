"""DeepEP V1's low-latency mode."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._engine import Shape, as_size, resolve_device
from ferro_ep._group import AnyGroup
from ferro_ep._roll_call import RollCall
from ferro_ep._tensors import as_global_scale, check_tensor, is_freed, matrix_shape, required
from ferro_ep.deep_ep._arguments import (
    Payload,
    as_produced,
    check_handle,
    check_statistics,
    pack,
    refuse,
)
from ferro_ep.deep_ep._arrivals import Arrivals
from ferro_ep.deep_ep._base import LEAST_TOPK, BaseBuffer, Sizes, channels
from ferro_ep.deep_ep._endpoint import Endpoint, Limits, Route, Sent
from ferro_ep.deep_ep._fp4 import as_swizzled
from ferro_ep.deep_ep.utils.event import EventOverlap
from ferro_ep.errors import InvalidArgumentError, UnsupportedError

Hook: TypeAlias = Callable[[], None] | None

# With `enable_shrink`, a rank may be gone before the first call shows the shape. So the engine is
# set up at once, for what DeepEP allows by default. A hint or a first call can ask for more.
_SHRINK_LIMITS = Limits(tokens=512, hidden=8192, topk=12)


class _SizeHint(int):
    """A size that remembers its shape, which DeepEP's constructor has no other way to learn."""

    tokens: int
    hidden: int


class _Tokens(NamedTuple):
    """What a dispatch sends, and in which form."""

    x: Tensor
    scales: Tensor | None = None
    # One value for each token, which travels as the weight of each of its slots.
    token_values: Tensor | None = None
    quantize: str | None = None
    global_scale: Tensor | None = None
    tiled: bool = False


class LowLatencyHandle:
    """Reads as `(src_info, layout_range, capacity, hidden, experts)`.

    The two tensors are computed at each reading, which must come after the dispatch's hook.
    """

    def __init__(self, route: Route, shape: tuple[int, int, int], topk_idx: Tensor) -> None:
        self._route, self._shape, self._slots = route, shape, topk_idx.shape

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: int) -> Any:
        index, (experts, capacity, hidden) = range(len(self))[index], self._shape
        if index == 0:
            return Arrivals(self._route).token_of_row(experts * capacity).view(experts, capacity)
        if index == 1:
            counts = Arrivals(self._route).by_expert_and_rank(experts, capacity)
            return (counts.cumsum(1) - counts) << 32 | counts
        ranks = self._route.endpoint.group.size
        return (capacity // ranks, hidden, experts * ranks)[index - 2]


class LowLatencyBuffer(BaseBuffer):
    """The low-latency calls of `Buffer`."""

    def __init__(
        self, group: AnyGroup, heap_bytes: int, timeout: float, shrinks: bool, size_hint: int = 0
    ) -> None:
        super().__init__(group, Sizes(heap_bytes), timeout)
        # By device and shape. None is given up for another, since a graph may write to it.
        self._combine_inputs: dict[tuple[torch.device, tuple[int, ...]], Tensor] = {}
        self._shrinking: Endpoint | None = None
        hinted = self._hinted_limits(size_hint)
        if shrinks:
            masking = [it for it in self._endpoints if it.settings.mask_missing]
            if masking:
                self._shrinking = masking[-1]
            else:
                self._set_up_shrinking(resolve_device(None), hinted or _SHRINK_LIMITS)
            self._roll_call = RollCall(self._group, self._timeout)
        elif hinted is not None:
            self._endpoint_that_fits(resolve_device(None), hinted, decodes=True)

    def destroy(self) -> None:
        """Waits for all ranks, then frees the memory."""
        if self._shrinking is not None:
            self._roll_call.close()
        super().destroy()

    def _rejoin(self, group: AnyGroup) -> None:
        super()._rejoin(group)
        if self._shrinking is not None:
            self._roll_call.close()
            self._roll_call = RollCall(self._group, self._timeout)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """About what top-8 takes. A constructor that is given it reads the shape from it."""
        size = _SizeHint(4 * num_max_dispatch_tokens_per_rank * 8 * hidden * 2)
        size.tokens, size.hidden = num_max_dispatch_tokens_per_rank, hidden
        return size

    def _hinted_limits(self, size: int) -> Limits | None:
        """The limits of a size from that hint, with as large a top-k as latency mode takes."""
        if not isinstance(size, _SizeHint):
            return None
        topks = range(_SHRINK_LIMITS.topk, LEAST_TOPK - 1, -1)
        choices = (Limits(size.tokens, size.hidden, topk) for topk in topks)
        device = resolve_device(None)
        return next((it for it in choices if not self._refusal_of_latency_mode(device, it)), None)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Nothing needs cleaning. With `enable_shrink` it masks the ranks that do not call it."""
        if (endpoint := self._shrinking) is not None:
            empty = endpoint.engine.empty
            nothing, no_ids = empty(0, 16, torch.uint8), empty(0, 1, torch.int32)
            sent = Sent(nothing, None, no_ids, None)
            endpoint.dispatch(Shape(num_experts, 1, True), sent, rows=0)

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
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        **options_of_forks: Any,
    ) -> tuple[Payload, Tensor, LowLatencyHandle, EventOverlap, Hook]:
        """Returns `[local experts, ranks * limit, hidden]` rows, counts, handle, event and hook.

        `use_nvfp4` overrides `use_fp8`. The experts are then the rows' last dimension, and the
        scales are swizzled.
        """
        refuse(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats, **options_of_forks)
        if use_nvfp4:
            sent = _Tokens(x, None, None, "nvfp4", as_global_scale(x_global_scale), tiled=True)
        elif use_fp8 and use_ue8m0 and not round_scale:
            raise InvalidArgumentError("UE8M0 holds only powers of two; pass round_scale=True")
        else:
            # SGLang passes its model's global scale with every payload, so that has no effect here.
            scale_format = "ue8m0" if use_ue8m0 else "power_of_two" if round_scale else "float32"
            sent = _Tokens(x, quantize=scale_format if use_fp8 else None)
        rows, scales, counts, handle, event, hook = self._dispatch_by_expert(
            sent,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            cumulative_local_expert_recv_stats,
            async_finish,
            return_recv_hook,
        )
        if use_nvfp4:
            rows = rows.permute(1, 2, 0)
        return pack(rows, scales), counts, handle, event, hook

    def low_latency_dispatch_fp4(
        self,
        x: Tensor,
        x_scales: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        per_token_scale: Tensor | None = None,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        swizzle_scales: bool = False,
    ) -> tuple[tuple[Tensor, Tensor, Tensor | None], Tensor, LowLatencyHandle, EventOverlap, Hook]:
        """`low_latency_dispatch` of NVFP4 that is quantized already, and arrives bit for bit.

        The payload is the rows, their scales, and each row's `per_token_scale` if there is one.
        """
        sent = _Tokens(
            x, required("x_scales", x_scales), per_token_scale, tiled=bool(swizzle_scales)
        )
        rows, scales, counts, handle, event, hook = self._dispatch_by_expert(
            sent,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            None,
            async_finish,
            return_recv_hook,
        )
        plan, by_row = handle._route.plan, None
        if per_token_scale is not None:
            weights = plan.memory.view(torch.float32)[plan.layout.weights]
            by_row = weights[: handle._route.rows].view(rows.shape[:2])
        assert scales is not None
        return (rows, scales, by_row), counts, handle, event, hook

    def _dispatch_by_expert(
        self,
        sent: _Tokens,
        topk_idx: Tensor,
        limit: int,
        experts: int,
        stats: Tensor | None,
        async_finish: bool,
        return_recv_hook: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor, LowLatencyHandle, EventOverlap, Hook]:
        _check_overlap(async_finish, return_recv_hook)
        limit = as_size("num_max_dispatch_tokens_per_rank", limit)
        local, capacity = self._local_experts(experts), limit * self._group.size
        x, scales, weights, quantize, global_scale, tiled = sent

        with self._schedule(required("x", x).device, async_finish, None) as schedule:
            x, topk_idx = schedule.take("x", x), schedule.take("topk_idx", topk_idx)
            stats = schedule.take("the statistics", stats)
            (tokens, _), topk = matrix_shape("x", x), matrix_shape("topk_idx", topk_idx)[1]
            if tokens > limit:
                raise InvalidArgumentError(f"{tokens} tokens exceed the limit of {limit}; raise it")
            if stats is not None:
                check_statistics(stats, x.device, local)
            if weights is not None:
                weights = schedule.take("per_token_scale", weights)
                weights = check_tensor(
                    "per_token_scale", weights, x.device, (tokens,), readable=True
                )
                weights = weights[:, None].expand(tokens, topk)
            if self._shrinking is None:
                endpoint = self._endpoint(x, topk, limit, decodes=True)
            else:
                endpoint = self._shrinking_for(x.device, Limits(limit, channels(x), topk))

            layout = _native.PlanLayout(
                endpoint.engine, Shape(experts, topk, True, 1, capacity), tokens, None
            )
            out, scales, plan, pending = _native.dispatch(
                layout,
                x,
                topk_idx,
                weights,
                local * capacity,
                scales=schedule.take("x_scales", scales),
                quantize=quantize,
                column_major=quantize is not None,
                split=bool(return_recv_hook),
                global_scale=schedule.take("x_global_scale", global_scale),
                tiled=tiled,
            )
            route = Route(endpoint, plan, local * capacity)
            counts = route.expert_counts()
            hook = _hook(route, pending, stats)
            event = schedule.finish(out, scales, counts)
        if scales is not None and tiled:
            scales = as_swizzled(scales, local)
        elif scales is not None and quantize is not None:
            scales = scales.view(local, -1, capacity).transpose(1, 2)
        elif scales is not None:
            scales = scales.view(local, capacity, -1)
        hidden = x.shape[1] if sent.scales is None else channels(x)
        handle = LowLatencyHandle(route, (local, capacity, hidden), topk_idx)
        return out.view(local, capacity, out.shape[1]), scales, counts, handle, event, hook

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
        *,
        use_fp8: bool = False,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int | None = None,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
        **options_of_forks: Any,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Returns the weighted sums, rounded once, the event and the hook.

        The kernel reads `topk_idx` again, and skips the slots that have become -1 since dispatch.
        `use_fp8` is `ferro_ep.Buffer.combine`'s `as_fp8`. With `overlap`, a block of `block_m` rows
        is read once its `comp_signal` has reached `threshold`, or an expert's rows once its
        `src_signals` has reached `src_signal_expect_value`. The call then holds at most `num_sms`.
        The handle knows the counts, so `packed_recv_count` is not read.
        """
        refuse(use_logfmt=use_logfmt, combine_wait_recv_cost_stats=combine_wait_recv_cost_stats)
        refuse(**options_of_forks)
        _check_overlap(async_finish, return_recv_hook)
        route = _checked(handle)._route
        device = route.endpoint.device
        if zero_copy:
            x = self._zero_copy_input(handle)

        with self._schedule(device, async_finish, None) as schedule:
            x = check_tensor(
                "x", schedule.take("x", x), device, (*handle._shape[:2], None), readable=True
            )
            ids = required("topk_idx", schedule.take("topk_idx", topk_idx))
            weights = schedule.take("topk_weights", topk_weights)
            check_tensor("topk_weights", weights, device, handle._slots)
            produced, usual_sms = None, None
            if overlap:
                signals = (
                    schedule.take("comp_signal", comp_signal),
                    schedule.take("src_signals", src_signals),
                )
                produced = as_produced(x, signals, block_m, threshold, src_signal_expect_value)
                if num_sms is not None:
                    usual_sms = route.endpoint.engine.set_sms(as_size("num_sms", num_sms))
            try:
                sums, pending = _native.combine(
                    route.plan,
                    x.flatten(0, 1),
                    "unsummed",
                    weights=weights,
                    topk_idx=ids,
                    out=schedule.take("out", out),
                    split=bool(return_recv_hook),
                    as_fp8=bool(use_fp8),
                    when_produced=produced,
                )
            finally:
                if usual_sms is not None:
                    route.endpoint.engine.set_sms(usual_sms)
            return sums, schedule.finish(sums), _hook(route, pending)

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """The tensor that a combine with `zero_copy` reads. Combine never copies its input."""
        key = device, shape = _checked(handle)._route.endpoint.device, handle._shape
        if key not in self._combine_inputs or is_freed(self._combine_inputs[key]):
            # It must stay writable after a first call in inference mode.
            with torch.inference_mode(False):
                self._combine_inputs[key] = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return self._combine_inputs[key]

    def _zero_copy_input(self, handle: LowLatencyHandle) -> Tensor:
        rows = self._combine_inputs.get((handle._route.endpoint.device, handle._shape))
        if rows is None:
            raise InvalidArgumentError(
                "a combine with zero_copy has no rows to read; write them to the tensor that "
                "get_next_low_latency_combine_buffer returns"
            )
        return rows

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Local, but all other ranks that carry on must make it between the same two calls."""
        engine = self._masks().engine
        if not 0 <= rank_to_mask < self._group.size:
            last = self._group.size - 1
            raise InvalidArgumentError(f"there is no rank {rank_to_mask}; name one of 0 to {last}")
        if mask:
            engine.mask(rank_to_mask)
        elif rank_to_mask in engine.masked_ranks():
            raise UnsupportedError(
                f"rank {rank_to_mask} has missed calls, so one rank alone cannot take it back; "
                "call low_latency_clean_mask_buffer on all ranks"
            )

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 1 for each masked rank, else 0, in stream order."""
        endpoint = self._masks()
        check_tensor(
            "mask_status",
            mask_status,
            endpoint.device,
            (self._group.size,),
            (torch.int32,),
            readable=True,
        )
        endpoint.engine.copy_masks(mask_status[:, None])

    def low_latency_clean_mask_buffer(self) -> None:
        """Starts afresh with the ranks that call it, masked or not, and ends all handles.

        Unlike DeepEP's, it waits for them, and the other ranks are masked afterwards.
        """
        engine = self._masks().engine
        self._check_usable()
        members, ended = self._roll_call.call()
        for rank in ended:
            engine.mask_dead(rank)
        engine.regroup(members)

    def _masks(self) -> Endpoint:
        if self._shrinking is None:
            raise InvalidArgumentError("the buffer has no masks; create it with enable_shrink=True")
        return self._shrinking

    def _shrinking_for(self, device: torch.device, limits: Limits) -> Endpoint:
        """All masks must be in one engine, which is replaced only before a graph can hold it."""
        endpoint = self._masks()
        if endpoint.device != device or not endpoint.limits.cover(limits):
            if endpoint.device == device and self._has_dispatched:
                raise InvalidArgumentError(
                    f"the call needs {limits}, but this buffer with enable_shrink has "
                    f"{endpoint.limits}; give its first dispatch the largest, or make a new one"
                )
            self._set_up_shrinking(device, limits)
            if not self._has_dispatched:
                del self._endpoints[endpoint]
                endpoint.close()
        self._has_dispatched = True
        return self._masks()

    def _set_up_shrinking(self, device: torch.device, limits: Limits) -> None:
        # A caller that asks for masks recovers from failures, so none ends the process.
        settings = replace(
            self._settings(_SHRINK_LIMITS if _SHRINK_LIMITS.cover(limits) else limits, "latency"),
            mask_missing=True,
            mask_with_any_handle=True,
            on_failure="log",
        )
        self._shrinking = self._set_up(device, settings, decodes=True)


def _hook(route: Route, pending: _native.Pending | None, stats: Tensor | None = None) -> Hook:
    """The receive phase of a split call. For any other call, it adds up the statistics now."""
    if pending is None:
        if stats is not None:
            stats += route.expert_counts()
        return None
    stream = route.endpoint.stream() if stats is not None and stats.is_cuda else None
    unfinished = [pending]

    def receive() -> None:
        if unfinished:
            unfinished.pop().finish()
            if stats is not None:
                with torch.cuda.stream(stream):
                    stats.add_(route.expert_counts())

    return receive


def _check_overlap(async_finish: bool, return_recv_hook: bool) -> None:
    if async_finish and return_recv_hook:
        raise InvalidArgumentError("a call has an event or a hook; ask for only one of them")


def _checked(handle: object) -> LowLatencyHandle:
    return check_handle(handle, LowLatencyHandle, "low_latency_dispatch")

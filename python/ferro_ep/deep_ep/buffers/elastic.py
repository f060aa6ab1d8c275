"""DeepEP V2."""

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._engine import Shape, as_size, resolve_device
from ferro_ep._group import DEFAULT_TIMEOUT, AnyGroup, Group
from ferro_ep._shared_memory import heap_size, round_up
from ferro_ep._tensors import check_tensor, matrix_shape, required
from ferro_ep.deep_ep import _carried_weights
from ferro_ep.deep_ep._arguments import (
    Bias,
    Payload,
    check_handle,
    check_statistics,
    check_weights,
    pack,
    refuse,
    unpack,
    unpack_bias,
)
from ferro_ep.deep_ep._base import (
    DEFAULT_SMS,
    MOST_TOKENS,
    BaseBuffer,
    Sizes,
    channels,
    default_timeout,
)
from ferro_ep.deep_ep._endpoint import Endpoint, Limits, Sent
from ferro_ep.deep_ep._ep_handle import EPHandle, worst_rows
from ferro_ep.deep_ep._schedule import AnyEvent
from ferro_ep.deep_ep._tables import Copy, copy_tables
from ferro_ep.deep_ep.utils.event import EventHandle, EventOverlap
from ferro_ep.errors import InvalidArgumentError

__all__ = ["EPHandle", "ElasticBuffer"]

# A buffer of at most this limit decodes in an engine of its own, since SGLang gives that limit in
# every call, whatever the batch. In a larger buffer, each call's limit chooses the protocol.
_MOST_DECODE_TOKENS = 1024


class ElasticBuffer(BaseBuffer):
    """DeepEP's `ElasticBuffer`. Results are always deterministic.

    Given `hidden`, the constructor is collective and takes all memory, on the current device.
    `num_bytes` is the size of the shared heap. If the ranks give different sizes or token limits,
    all take the largest. The options for RDMA change nothing: `FERRO_EP_NETWORK` chooses what
    carries rows between NVLink domains.
    `FERRO_EP_TIMEOUT` replaces the default of `num_gpu_timeout_secs`.
    `FERRO_EP_ON_FAILURE=log` keeps a failure under graph replay from ending the process.
    """

    def __init__(
        self,
        group: AnyGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        refuse(num_cpu_bytes=num_cpu_bytes)
        if num_bytes is None:
            num_bytes = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        timeout = (
            default_timeout() if num_gpu_timeout_secs == DEFAULT_TIMEOUT else num_gpu_timeout_secs
        )
        super().__init__(
            group, Sizes(num_bytes, num_max_tokens_per_rank, hidden, num_topk), timeout
        )
        self.group, self.rank_idx, self.num_ranks = group, self._group.rank, self._group.size
        self.num_bytes, self.num_max_tokens_per_rank = num_bytes, num_max_tokens_per_rank
        self.deterministic, self.explicitly_destroy = deterministic, explicitly_destroy
        self.allow_hybrid_mode, self.num_allocated_qps = allow_hybrid_mode, num_allocated_qps
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_logical_domain_size()
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank_idx
        self._decode_limits: dict[Limits, int] = {}
        if hidden:
            self._take_memory(resolve_device(None))

    def _take_memory(self, device: torch.device) -> None:
        """Sets up the engines of all calls that keep to the constructor's limits."""
        _, tokens, hidden, topk = self._common_sizes(device)
        self._endpoint_that_fits(device, Limits(_usual_tokens(tokens), hidden, topk), decodes=False)
        if tokens := self._decode_tokens(device, Limits(tokens, hidden, topk)):
            self._endpoint_that_fits(device, Limits(tokens, hidden, topk), decodes=True)

    @staticmethod
    def get_buffer_size_hint(
        group: AnyGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """1.25 times a bfloat16 output: the largest compact one, or an evenly expanded one."""
        rows = num_max_tokens_per_rank * max(Group(group).size, num_topk)
        return heap_size(rows * hidden * 2 * 5 // 4)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_logical_domain_size(self) -> tuple[int, int]:
        return 1, self.num_ranks

    get_physical_domain_size = get_logical_domain_size

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *rates: float, **named_rates: float
    ) -> int:
        """The default budget, whatever the shape."""
        return DEFAULT_SMS

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """No queue pair is used."""
        return 0

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Waits on the host until all ranks' calls are over."""
        for endpoint in self._endpoints:
            endpoint.engine.synchronize()
        self._group.all_gather(b"", "a barrier")

    def dispatch(
        self,
        x: Payload,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: AnyEvent = None,
        previous_event_before_epilogue: AnyEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Payload, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Returns the rows, their local ids unless expanded, their weights, handle and event.

        Padding between experts is zero, unless the call neither waits nor has `do_zero_padding`.
        """
        (data, scales), expand = unpack(x), bool(do_expand)
        device, column_major = required("x", data).device, bool(use_tma_aligned_col_major_sf)
        events = (previous_event, previous_event_before_epilogue)
        with self._schedule(device, async_with_compute_stream, *events) as schedule:
            data, scales = schedule.take("x", data), schedule.take("the scales", scales)
            weights = schedule.take("topk_weights", topk_weights)
            stats = schedule.take("the statistics", cumulative_local_expert_recv_stats)
            tokens, limit = matrix_shape("x", data)[0], num_max_tokens_per_rank
            if handle is None:
                ids = schedule.take("topk_idx", topk_idx)
                experts = self._local_experts(num_experts) * self.num_ranks
                capacity = self._capacity(limit, device)
                alignment = 1 if expert_alignment is None else expert_alignment
            else:
                given = (num_experts, limit and self._capacity(limit, device), expert_alignment)
                experts, capacity, alignment = _settings_of(handle, given, topk_idx, do_cpu_sync)
                ids = handle._topk_idx
            ids = check_tensor("topk_idx", ids, device, (tokens, None))
            if tokens > capacity or alignment < 1:
                raise InvalidArgumentError(
                    f"there are {tokens} tokens and the alignment is {alignment}; keep to "
                    f"num_max_tokens_per_rank, which is {capacity}, and align to at least 1"
                )
            if weights is not None:
                check_weights(weights, device, ids.shape)
            if stats is not None:
                check_statistics(stats, device, experts // self.num_ranks)

            shape = Shape(experts, ids.shape[1], expand, alignment if expand else 1)
            if handle is None:
                waits, sms = do_cpu_sync is None or do_cpu_sync, num_sms or DEFAULT_SMS
                rows = None if waits else worst_rows(shape, self.num_ranks, capacity)
                endpoint = self._endpoint_for(data, shape.topk, capacity, waits)
                if not waits:
                    # An engine for decoding takes any limits, even ones that differ between ranks.
                    common = None if self._endpoints[endpoint] else capacity
                    shape = shape._replace(
                        zeroes_padding=bool(do_zero_padding), common_tokens=common
                    )
            else:
                rows = handle.num_expanded_tokens if expand else handle.num_recv_tokens
                endpoint, sms = handle._route.endpoint, num_sms or handle.num_sms
            endpoint.engine.set_sms(sms)

            carries, reweighs = weights is not None and not expand, weights is not None and expand
            if weights is not None and carries:
                scales = _carried_weights.join(scales, weights)
            arrives_transposed = column_major and not carries
            # Routing again places every row as before, and takes new weights or another layout.
            if handle is None or expand != handle.do_expand or reweighs:
                if handle is not None:
                    handle._make_ready()
                sent = Sent(data, scales, ids, weights if expand else None)
                route, (out, out_scales, *_) = endpoint.dispatch(
                    shape, sent, rows, arrives_transposed
                )
            else:
                route = handle._route
                out, out_scales = endpoint.redispatch(route, data, scales, arrives_transposed)

            # In decoding each launch counts, so one makes all that is left.
            is_new, carried = handle is None, None
            kept_ids, copies = _copy_of(ids) if is_new else (ids, [])
            if carries and out_scales is not None:
                out_scales, carried, more = _carried_weights.split(
                    out_scales, shape.topk, column_major
                )
                copies += more
            tables = copy_tables(route.plan, route.rows, not expand, reweighs, is_new, copies)
            out_ids, out_weights = tables.ids, carried if carries else tables.weights
            if stats is not None:
                stats += route.expert_counts()
            if handle is None:
                handle = EPHandle(route, shape, alignment, capacity, sms, kept_ids, tables.ends)
            event = schedule.finish(out, out_scales, out_ids, out_weights)
        if is_new:
            handle._routed = event.event
            if not do_handle_copy:
                handle.topk_idx = topk_idx
        return endpoint.unless_bad_id((pack(out, out_scales), out_ids, out_weights, handle, event))

    def _capacity(self, limit: int | None, device: torch.device) -> int:
        """A call's token limit. The constructor's stands for the largest of any rank."""
        limit = self.num_max_tokens_per_rank if limit is None else limit
        if limit == self._own_sizes.tokens:
            return self._common_sizes(device).tokens
        return as_size("num_max_tokens_per_rank", limit)

    def _endpoint_for(self, x: Tensor, topk: int, capacity: int, waits: bool) -> Endpoint:
        """A call's limit may differ between ranks, so it counts only if it exceeds the buffer's."""
        limits = Limits(max(self._common_sizes(x.device).tokens, capacity), channels(x), topk)
        if not waits and (tokens := self._decode_tokens(x.device, limits)):
            return self._endpoint(x, topk, tokens, decodes=True)
        return self._endpoint(x, topk, _usual_tokens(limits.tokens), decodes=False)

    def _decode_tokens(self, device: torch.device, limits: Limits) -> int:
        """The token limit of the engine that decodes within `limits`, or 0 for no such engine."""
        if limits not in self._decode_limits:
            tokens = max(limits.tokens, _native.AUTO_LATENCY_TOKENS)
            is_small = self._common_sizes(device).tokens and tokens <= _MOST_DECODE_TOKENS
            fits = is_small and not self._refusal_of_latency_mode(
                device, limits._replace(tokens=tokens)
            )
            self._decode_limits[limits] = tokens if fits else 0
        return self._decode_limits[limits]

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: AnyEvent = None,
        previous_event_before_epilogue: AnyEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns the unweighted sums, each slot's weight from its expert's rank, and the event."""
        route, (first, second) = checked(handle)._route, unpack_bias(bias)
        endpoint, events = route.endpoint, (previous_event, previous_event_before_epilogue)
        with self._schedule(endpoint.device, async_with_compute_stream, *events) as schedule:
            x, weights = schedule.take("x", x), schedule.take("topk_weights", topk_weights)
            biases = schedule.take("bias", first), schedule.take("bias", second)
            if weights is not None:
                shape = (route.rows,) if handle.do_expand else (route.rows, route.plan.layout.topk)
                check_weights(weights, endpoint.device, shape)
            endpoint.engine.set_sms(num_sms or handle.num_sms)
            presums = self.allow_multiple_reduction or not handle.do_expand
            out = endpoint.combine(route, x, "plain" if presums else "unsummed", biases)
            if weights is not None:
                values = weights[:, None] if handle.do_expand else weights
                weights = _native.combine_weights(route.plan, values)
            return out, weights, schedule.finish(out, weights)


def _usual_tokens(limit: int) -> int:
    return round_up(max(limit, 1), MOST_TOKENS)


def checked(handle: object) -> EPHandle:
    return check_handle(handle, EPHandle, "dispatch")


def _settings_of(
    handle: EPHandle,
    given: tuple[int | None, ...],
    topk_idx: Tensor | None,
    do_cpu_sync: bool | None,
) -> tuple[int, int, int]:
    own = (checked(handle).num_experts, handle.num_max_tokens_per_rank, handle.expert_alignment)
    differs = any(value not in (None, kept) for value, kept in zip(given, own, strict=True))
    if differs or topk_idx is not None or do_cpu_sync:
        raise InvalidArgumentError(
            "a handle fixes the routing; leave out topk_idx, do_cpu_sync, num_experts, "
            "num_max_tokens_per_rank and expert_alignment"
        )
    return own


def _copy_of(ids: Tensor) -> tuple[Tensor, list[Copy]]:
    """A new tensor, and the copy that is still to fill it."""
    if ids.dtype not in (torch.int32, torch.int64):
        return ids.clone(), []
    copy = ids.new_empty(ids.shape)
    return copy, [(ids, copy)]

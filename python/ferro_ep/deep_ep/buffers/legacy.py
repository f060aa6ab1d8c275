"""DeepEP V1's normal mode, and its buffer."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._engine import Shape, resolve_device
from ferro_ep._group import AnyGroup, Communicator, Group
from ferro_ep._shared_memory import heap_size, round_up
from ferro_ep._tensors import check_tensor, matrix_shape, required
from ferro_ep.deep_ep._arguments import (
    Bias,
    Payload,
    check_handle,
    check_weights,
    pack,
    unpack,
    unpack_bias,
)
from ferro_ep.deep_ep._arrivals import Arrivals
from ferro_ep.deep_ep._base import MOST_TOKENS, default_timeout
from ferro_ep.deep_ep._endpoint import Route, Sent
from ferro_ep.deep_ep._schedule import AnyEvent
from ferro_ep.deep_ep._tables import LayoutCheck, count_layout
from ferro_ep.deep_ep.buffers.low_latency import LowLatencyBuffer
from ferro_ep.deep_ep.utils.event import EventHandle, EventOverlap
from ferro_ep.errors import InvalidArgumentError, UnsupportedError

# The size hint is for a rank that receives so many tokens from each of up to 8 ranks.
_HINT_TOKENS = 8192


@dataclasses.dataclass
class Config:
    """The SM budget of a call. The chunk sizes change nothing."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return heap_size(hidden_bytes * _HINT_TOKENS * min(num_ranks, 8))

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


class Handle:
    """The routing of one dispatch. Of DeepEP's tuple, it has the elements 0, 3 and 4."""

    def __init__(self, route: Route, is_token_in_rank: Tensor) -> None:
        self._route, self._is_token_in_rank = route, is_token_in_rank

    def __getitem__(self, index: int) -> Tensor:
        route, group = self._route, self._route.endpoint.group
        if index == 0:
            # The other ranks' columns are unknown here.
            matrix = route.plan.memory.new_full((group.size, group.size), -1)
            matrix[:, group.rank] = Arrivals(route).tokens_up_to_rank()
            return matrix
        if index == 3:
            return Arrivals(route).token_of_row(route.rows)
        if index == 4:
            return self._is_token_in_rank
        raise UnsupportedError(f"element {index} of a handle is DeepEP's own; use 0, 3 or 4")


class Buffer(LowLatencyBuffer):
    """DeepEP's `Buffer`.

    `num_nvl_bytes` is the size of the shared heap. In `low_latency_mode`, a `num_rdma_bytes` from
    the size hint makes the constructor collective, and it takes that mode's memory at once.
    The other options for RDMA and fabric change nothing:
    `FERRO_EP_NETWORK` chooses what carries rows between NVLink domains.
    `FERRO_EP_TIMEOUT` sets the deadline of every wait, in seconds; the default is 100.
    `FERRO_EP_ON_FAILURE=log` keeps a failure under graph replay from ending the process.
    """

    num_sms = 20

    def __init__(
        self,
        group: AnyGroup,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Communicator | None = None,
        use_fabric: bool = False,
    ) -> None:
        self.group = comm if group is None else group
        size_hint = num_rdma_bytes if low_latency_mode else 0
        super().__init__(self.group, num_nvl_bytes, default_timeout(), enable_shrink, size_hint)
        self.rank, self.group_size = self._group.rank, self._group.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy
        self.enable_shrink = enable_shrink
        self._layouts = LayoutCheck(self.group_size)

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 works, which it does on every device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    def get_local_buffer_tensor(self, *arguments: Any, **options: Any) -> Tensor:
        """An empty tensor. Callers zero this to reset the staging memory, which never needs it."""
        return _empty_local_buffer(*arguments, **options)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: AnyEvent = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Returns tokens by rank, `None`, slots by expert, `is_token_in_rank` and the event."""
        ranks, device = self.group_size, required("topk_idx", topk_idx).device
        experts = self._local_experts(num_experts) * ranks
        with self._schedule(device, async_finish, previous_event) as schedule:
            ids = schedule.take("topk_idx", topk_idx)
            per_rank, per_expert, in_rank = count_layout(ids, ranks, experts)
            self._layouts.note(ids, in_rank, experts)
            event = schedule.finish(per_rank, per_expert, in_rank)
        return per_rank, None, per_expert, in_rank, event

    def dispatch(
        self,
        x: Payload,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: AnyEvent = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[
        Payload, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap
    ]:
        """Returns the rows, their local ids and weights, counts by expert, handle and event."""
        (data, scales), sms, ranks = unpack(x), (config or self).num_sms, self.group_size
        device = required("x", data).device
        with self._schedule(device, async_finish, previous_event) as schedule:
            data, scales = schedule.take("x", data), schedule.take("the scales", scales)
            if handle is not None:
                if topk_idx is not None or topk_weights is not None:
                    raise InvalidArgumentError("a handle fixes the routing; pass no ids or weights")
                route = _route_of(handle)
                route.endpoint.engine.set_sms(sms)
                outputs = route.endpoint.redispatch(route, data, scales)
                return pack(*outputs), None, None, None, None, schedule.finish(*outputs)

            ids = schedule.take("topk_idx", topk_idx)
            weights = schedule.take("topk_weights", topk_weights)
            in_rank = schedule.take("is_token_in_rank", is_token_in_rank)
            per_expert = schedule.take("num_tokens_per_expert", num_tokens_per_expert)
            size = (matrix_shape("x", data)[0], ranks)
            in_rank = check_tensor("is_token_in_rank", in_rank, device, size, (torch.bool,))
            per_expert = check_tensor("num_tokens_per_expert", per_expert, device, (None,))
            local = self._local_experts(per_expert.shape[0])
            if expert_alignment < 1 or num_worst_tokens < 0:
                raise InvalidArgumentError(
                    f"expert_alignment is {expert_alignment} and num_worst_tokens is "
                    f"{num_worst_tokens}; use at least 1 and 0"
                )
            if ids is not None:
                experts = local * ranks
                self._layouts.check(ids, in_rank, experts)
            elif weights is None:
                check_tensor("num_tokens_per_expert", per_expert, None, (None,), readable=True)
                ids, experts = _ranks_as_experts(in_rank), ranks
            else:
                raise InvalidArgumentError("there are weights but no ids; pass topk_idx too")

            endpoint = self._endpoint(data, ids.shape[1], MOST_TOKENS, decodes=False)
            endpoint.engine.set_sms(sms)
            sent = Sent(data, scales, ids, weights, (topk_idx is not None, weights is not None))
            shape, rows = Shape(experts, ids.shape[1]), num_worst_tokens or None
            route, received = endpoint.dispatch(shape, sent, rows)
            counts = route.counts or []
            if topk_idx is None and counts:
                counts = _count_over_ranks(endpoint.group, per_expert)
            event = schedule.finish(*received)
        if expert_alignment > 1:
            counts = [round_up(count, expert_alignment) for count in counts]
        payload, handle = pack(received.x, received.scales), Handle(route, in_rank)
        result = payload, received.topk_idx, received.weights, counts, handle, event
        return endpoint.unless_bad_id(result)

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: AnyEvent = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns the sums of the rows and of the weights, both in rank order, and the event."""
        route, (first, second) = _route_of(handle), unpack_bias(bias)
        endpoint = route.endpoint
        with self._schedule(endpoint.device, async_finish, previous_event) as schedule:
            x, weights = schedule.take("x", x), schedule.take("topk_weights", topk_weights)
            biases = schedule.take("bias", first), schedule.take("bias", second)
            if weights is not None:
                check_weights(weights, endpoint.device, (route.rows, None))
            endpoint.engine.set_sms((config or self).num_sms)
            out = endpoint.combine(route, x, "rank_order", biases)
            if weights is not None:
                sums = endpoint.combine(route, endpoint.as_rows(weights), "rank_order")
                weights = sums[:, : weights.shape[1]].contiguous()
            return out, weights, schedule.finish(out, weights)

    # DeepEP's `dispatch` and `combine` pass their arguments on to these if there are several hosts.
    internode_dispatch = dispatch
    internode_combine = combine


def _empty_local_buffer(
    dtype: torch.dtype,
    size: torch.Size | None = None,
    offset: int = 0,
    use_rdma_buffer: bool = False,
) -> Tensor:
    if size is not None or offset:
        raise UnsupportedError("the staging memory is private; allocate a tensor of your own")
    return torch.empty(0, dtype=dtype, device=resolve_device(None))


def _count_over_ranks(group: Group, per_expert: Tensor) -> list[int]:
    """Slots by local expert, for a dispatch whose plan knows no experts."""
    local = len(per_expert) // group.size
    gathered = group.all_gather_json(per_expert.tolist(), "a dispatch without topk_idx")
    return [sum(theirs[group.rank * local + i] for theirs in gathered) for i in range(local)]


def _ranks_as_experts(is_token_in_rank: Tensor) -> Tensor:
    check_tensor("is_token_in_rank", is_token_in_rank, None, (None, None), readable=True)
    ranks = is_token_in_rank.shape[1]
    if ranks > _native.MAX_TOPK:
        raise UnsupportedError(f"over {_native.MAX_TOPK} ranks, dispatch needs ids; pass topk_idx")
    return torch.where(is_token_in_rank, torch.arange(ranks, device=is_token_in_rank.device), -1)


def _route_of(handle: object) -> Route:
    return check_handle(handle, Handle, "dispatch")._route

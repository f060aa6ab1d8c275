"""The handle of DeepEP V2."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ferro_ep._engine import Shape
from ferro_ep._shared_memory import round_up
from ferro_ep.deep_ep._arrivals import Arrivals
from ferro_ep.deep_ep._endpoint import Route
from ferro_ep.deep_ep.utils.event import EventHandle


def worst_rows(shape: Shape, ranks: int, capacity: int) -> int:
    """The rows of an output that is made without waiting for the count, by DeepEP's formula."""
    if not shape.expert_major:
        return ranks * capacity
    local, alignment = shape.experts // ranks, shape.alignment
    return round_up(ranks * capacity * min(shape.topk, local) + (alignment - 1) * local, alignment)


class _Table:
    """Like `cached_property`, but it keeps a tensor only if that stays true.

    One that is computed outside a graph would miss the replays of a captured dispatch. One that is
    computed inside a graph for an earlier dispatch has no values before the first replay.
    """

    def __init__(self, compute: Callable[["EPHandle"], Tensor]) -> None:
        self._compute = compute

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, handle: "EPHandle | None", owner: type) -> Any:
        if handle is None:
            return self
        handle._make_ready()
        table = self._compute(handle)
        if handle._is_captured == handle._route.endpoint.is_capturing():
            vars(handle)[self._name] = table
        return table


class EPHandle:
    """The routing of one dispatch. It owns its data, so any number can wait for backward.

    Its tensors are computed when they are first read, on the stream that is current then. They are
    the caller's to change: no later call reads them.
    """

    def __init__(
        self,
        route: Route,
        shape: Shape,
        alignment: int,
        capacity: int,
        sms: int,
        topk_idx: Tensor,
        ends: Tensor | None,
    ) -> None:
        """It owns `topk_idx`. `ends` is the table that servers read, if dispatch has made it."""
        self.do_expand, self.num_experts = shape.expert_major, shape.experts
        self.expert_alignment, self.num_max_tokens_per_rank = alignment, capacity
        self.num_sms = sms
        self.num_recv_tokens_per_expert_list = [round_up(n, alignment) for n in route.counts or ()]
        self._route, self._is_captured = route, route.endpoint.is_capturing()
        # A dispatch that takes new weights or the other layout routes these again.
        self._topk_idx, self._ends = topk_idx, ends
        # The end of the dispatch, if that was asynchronous.
        self._routed: EventHandle | None = None

    @cached_property
    def num_recv_tokens(self) -> int:
        if self._route.counts is None:
            return self._route.endpoint.group.size * self.num_max_tokens_per_rank
        if not self.do_expand:
            return self._route.rows
        self._make_ready()
        return int(self._tokens_up_to_rank()[-1])

    @cached_property
    def num_expanded_tokens(self) -> int:
        if self._route.counts is not None:
            return sum(round_up(count, self.expert_alignment) for count in self._route.counts)
        shape = Shape(self.num_experts, self._topk_idx.shape[1], True, self.expert_alignment)
        return worst_rows(shape, self._route.endpoint.group.size, self.num_max_tokens_per_rank)

    def _rows_up_to_expert(self) -> Tensor:
        if self._ends is not None and self.do_expand:
            return self._ends
        counts, plan = self._route.expert_counts(), self._route.plan
        padding = -counts % self.expert_alignment
        if self.do_expand:
            return plan.memory[plan.layout.expert_offsets] - padding
        return (counts + padding).cumsum(0, dtype=torch.int32)

    def _tokens_up_to_rank(self) -> Tensor:
        if self._ends is not None and not self.do_expand:
            return self._ends
        return Arrivals(self._route).tokens_up_to_rank()

    def _sources(self) -> Tensor:
        return Arrivals(self._route).by_token(self.num_recv_tokens, self.num_max_tokens_per_rank)

    topk_idx = _Table(lambda handle: handle._topk_idx.clone())
    num_unaligned_recv_tokens_per_expert = _Table(lambda it: it._route.expert_counts().clone())
    psum_num_recv_tokens_per_expert = _Table(_rows_up_to_expert)
    psum_num_recv_tokens_per_scaleup_rank = _Table(_tokens_up_to_rank)
    recv_src_metadata = _Table(_sources)
    # Opaque in DeepEP, and empty here.
    dst_buffer_slot_idx = _Table(lambda handle: handle._route.plan.memory.new_empty(0))

    def _make_ready(self) -> None:
        """Lets the current stream read the plan, the ids and the ends."""
        endpoint = self._route.endpoint
        if not endpoint.is_cuda:
            return
        # An event belongs to the capture that recorded it, or to none.
        if self._routed is not None and self._is_captured == endpoint.is_capturing():
            self._routed.current_stream_wait()
        self._route.use()
        for tensor in (self._topk_idx, self._ends):
            if tensor is not None:
                tensor.record_stream(endpoint.stream())

"""DeepEP's `hybrid-ep` branch: the expert-major layout, with dense maps and probabilities."""

import dataclasses
from typing import NoReturn, TypeAlias

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._engine import Shape, as_size
from ferro_ep._group import AnyGroup
from ferro_ep._overflow import ids_within
from ferro_ep._shared_memory import heap_size, round_up
from ferro_ep._tensors import check_tensor, matrix_shape, required
from ferro_ep.deep_ep._arguments import check_handle, check_weights
from ferro_ep.deep_ep._base import DEFAULT_SMS, MOST_TOKENS, BaseBuffer, Sizes, default_timeout
from ferro_ep.deep_ep._dense import ids_of_map, indices_to_map, to_dense, to_slots
from ferro_ep.deep_ep._endpoint import Endpoint, Route, Sent
from ferro_ep.deep_ep._ep_handle import worst_rows
from ferro_ep.errors import InvalidArgumentError, UnsupportedError

__all__ = ["HybridEPBuffer", "HybridEpConfigInstance", "indices_to_map"]

# The constructor learns no top-k, so the heap is sized for this one.
_USUAL_TOPK = 8


@dataclasses.dataclass
class HybridEpConfigInstance:
    """Megatron passes ids in place of a map if this class of `hybrid_ep_cpp` has a `topk`."""

    topk: int = 0


@dataclasses.dataclass
class BufferConfig:
    """The largest sizes that the constructor or any call has given."""

    hidden_dim: int
    max_num_of_tokens_per_rank: int
    num_of_experts_per_rank: int


@dataclasses.dataclass
class Configurer:
    buffer_config: BufferConfig


@dataclasses.dataclass(frozen=True, eq=False)
class _Routing:
    """What a handle keeps of its dispatch."""

    route: Route
    shape: Shape
    # int64, without the slots that were dropped.
    ids: Tensor
    padded_counts: Tensor


# The tensor is the overflow flag, which callers read as `handle[-1]`.
Handle: TypeAlias = tuple[_Routing, Tensor]


class HybridEPBuffer(BaseBuffer):
    """DeepEP's `HybridEPBuffer`. Rows are ordered by expert, source rank and token.

    The permutation is always part of the transfer, so the options for its kernels change nothing.
    """

    def __init__(
        self,
        group: AnyGroup,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        hidden = as_size("hidden_dim", hidden_dim)
        tokens = as_size("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank)
        local_experts = as_size("num_local_experts", num_local_experts)
        # 1.25 times an even bfloat16 output, as for `ElasticBuffer`.
        heap_bytes = heap_size(tokens * _USUAL_TOPK * hidden * 2 * 5 // 4)
        super().__init__(group, Sizes(heap_bytes, tokens), default_timeout())
        self.group, self.rank, self.group_size = group, self._group.rank, self._group.size
        self.configurer = Configurer(BufferConfig(hidden, tokens, local_experts))
        self._local_expert_count = local_experts
        self._dispatch_sms = num_sms_dispatch_api or DEFAULT_SMS
        self._combine_sms = num_sms_combine_api or DEFAULT_SMS

    def empty_jit_cache(self) -> None:
        """Nothing is compiled at run time."""

    def dispatch(self, *arguments: object, **options: object) -> NoReturn:
        raise UnsupportedError(
            "HybridEPBuffer has no compact layout; use dispatch_with_permute and "
            "combine_with_unpermute, or ElasticBuffer"
        )

    combine = dispatch

    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | None = None,
        pad_multiple: int | None = None,
        handle: Handle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, Handle]:
        """Returns the rows, their probabilities and scales, each expert's padded count, a handle.

        With `num_permuted_tokens` the output has so many rows, and the slots whose rows would come
        after those are dropped. The counts are on the host, unless the call is `non_blocking`.
        """
        waits = not non_blocking if use_host_meta is None else use_host_meta
        rows = num_permuted_tokens
        rows = None if rows is None else as_size("num_permuted_tokens", rows)
        device = required("hidden", hidden).device
        with self._schedule(device, False, None) as schedule:
            x, scales = schedule.take("hidden", hidden), schedule.take("the scales", scaling_factor)
            probs = schedule.take("probs", probs)
            weights = schedule.take("topk_weights", topk_weights)
            tokens = matrix_shape("hidden", x)[0]
            if handle is None:
                ids, experts = self._choices(
                    x,
                    schedule.take("routing_map", routing_map),
                    schedule.take("topk_idx", topk_idx),
                    num_of_experts,
                    num_of_experts_per_rank,
                )
                alignment = as_size("pad_multiple", pad_multiple or 1)
                shape = Shape(experts, ids.shape[1], True, alignment)
                _check_rows(rows, alignment, waits)
            else:
                routing = _routing_of(handle)
                ids, shape = routing.ids, routing.shape
                _check_repeat(routing, rows, pad_multiple)
                check_tensor("hidden", x, ids.device, (len(ids), None))
            if probs is not None:
                check_tensor("probs", probs, device, (tokens, shape.experts), readable=True)
                weights = to_slots(probs, ids)
            if weights is not None:
                check_weights(weights, device, ids.shape)

            sent = Sent(x, scales, ids, weights, (False, weights is not None))
            if handle is None:
                out, out_probs, out_scales, handle = self._route(shape, sent, rows, waits)
            else:
                out, out_probs, out_scales = self._repeat(routing, sent)
        endpoint, counts = handle[0].route.endpoint, handle[0].padded_counts.clone()
        return endpoint.unless_bad_id((out, out_probs, out_scales, counts, handle))

    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: Handle | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        num_dispatched_tokens: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the unweighted sums, and each row's value of `probs` at its token and expert."""
        routing = _routing_of(handle)
        route, endpoint = routing.route, routing.route.endpoint
        with self._schedule(endpoint.device, False, None) as schedule:
            x, probs = schedule.take("hidden", hidden), schedule.take("probs", probs)
            if probs is not None:
                check_tensor("probs", probs, endpoint.device, (route.rows,), readable=True)
                check_weights(probs, endpoint.device, (route.rows,))
            endpoint.engine.set_sms(self._combine_sms)
            out = endpoint.combine(route, x, "plain")
            if probs is None:
                return out, None
            values = _native.combine_weights(route.plan, probs[:, None])
            # Dispatch has reported any id that is out of range, and its slot's value is 0.
            experts = routing.shape.experts
            return out, to_dense(values, routing.ids.clamp(-1, experts - 1), experts)

    def _choices(
        self,
        x: Tensor,
        routing_map: Tensor | None,
        topk_idx: Tensor | None,
        experts: int | None,
        local_experts: int | None,
    ) -> tuple[Tensor, int]:
        """New int64 ids, and the number of experts."""
        size = (len(x), None)
        if routing_map is not None:
            check_tensor("routing_map", routing_map, x.device, size, (torch.bool,), readable=True)
            experts = routing_map.shape[1]
        elif topk_idx is None:
            raise InvalidArgumentError("there is no routing; pass routing_map, topk_idx or handle")
        local_experts = local_experts or self._local_expert_count
        if self._local_experts(experts) != local_experts:
            raise InvalidArgumentError(
                f"there are {experts} experts, but {self.group_size} ranks of {local_experts}; "
                "pass num_of_experts_per_rank if it differs from the constructor's"
            )
        experts = local_experts * self.group_size
        if routing_map is not None:
            return ids_of_map(routing_map), experts
        integers = (torch.int16, torch.int32, torch.int64)
        ids = check_tensor("topk_idx", topk_idx, x.device, size, integers, readable=True)
        return ids.to(torch.int64, copy=True), experts

    def _route(
        self, shape: Shape, sent: Sent, rows: int | None, waits: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Handle]:
        x, ids, sizes = sent.x, sent.topk_idx, self.configurer.buffer_config
        tokens = max(self._common_sizes(x.device).tokens, len(x), 1)
        endpoint = self._endpoint(x, shape.topk, round_up(tokens, MOST_TOKENS), decodes=False)
        endpoint.engine.set_sms(self._dispatch_sms)
        if rows is None:
            overflow = torch.zeros(1, dtype=torch.int32, device=x.device)
        else:
            ids, overflow = _drop_past(rows, endpoint, shape, ids, tokens)
        route, received = endpoint.dispatch(shape, sent._replace(topk_idx=ids), rows)
        if route.counts is not None:
            padded = [round_up(count, shape.alignment) for count in route.counts]
            counts = torch.tensor(padded, dtype=torch.int64, device="cpu")
        else:
            counts = route.expert_counts().long()
            counts += -counts % shape.alignment
            counts = counts.cpu() if waits else counts
        sizes.hidden_dim = max(sizes.hidden_dim, x.shape[1])
        sizes.max_num_of_tokens_per_rank = max(sizes.max_num_of_tokens_per_rank, len(x))
        sizes.num_of_experts_per_rank = max(sizes.num_of_experts_per_rank, len(counts))
        handle = _Routing(route, shape, ids, counts), overflow
        return received.x, received.weights, received.scales, handle

    def _repeat(self, routing: _Routing, sent: Sent) -> tuple[Tensor, Tensor | None, Tensor | None]:
        route, endpoint = routing.route, routing.route.endpoint
        endpoint.engine.set_sms(self._dispatch_sms)
        if sent.weights is None:
            out, scales = endpoint.redispatch(route, sent.x, sent.scales)
            return out, None, scales
        # Routing again places every row as before, and takes the new weights.
        _, received = endpoint.dispatch(routing.shape, sent, route.rows)
        return received.x, received.weights, received.scales


def _drop_past(
    rows: int, endpoint: Endpoint, shape: Shape, ids: Tensor, tokens: int
) -> tuple[Tensor, Tensor]:
    """The ids without the slots that lie past each receiver's `rows`, and this rank's flag."""
    most = worst_rows(shape, endpoint.group.size, tokens)
    trial = _native.route(_native.PlanLayout(endpoint.engine, shape, len(ids), most), ids)
    overflow = trial.memory[trial.layout.expert_offsets][-1:] > rows
    return ids_within(rows, trial, ids), overflow.int()


def _routing_of(handle: object) -> _Routing:
    first = handle[0] if isinstance(handle, tuple) and handle else handle
    return check_handle(first, _Routing, "dispatch_with_permute")


def _check_rows(rows: int | None, alignment: int, waits: bool) -> None:
    if rows is None and not waits:
        raise InvalidArgumentError("a non_blocking call cannot count; pass num_permuted_tokens")
    if rows is not None and rows % alignment:
        raise InvalidArgumentError(
            f"num_permuted_tokens is {rows}; use a multiple of pad_multiple, which is {alignment}"
        )


def _check_repeat(routing: _Routing, rows: int | None, pad_multiple: int | None) -> None:
    own_rows, alignment = routing.route.rows, routing.shape.alignment
    if rows not in (None, own_rows) or pad_multiple not in (None, 0, alignment):
        raise InvalidArgumentError(
            f"the handle has {own_rows} rows in multiples of {alignment}; pass those as "
            "num_permuted_tokens and pad_multiple, or leave them out"
        )

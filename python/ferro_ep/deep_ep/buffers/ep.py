"""DeepEP 2.5: V2's calls with deferred results, and the transfers of replicas."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._engine import Shape, as_size, resolve_device
from ferro_ep._group import AnyGroup
from ferro_ep._shared_memory import heap_size
from ferro_ep._tensors import FLOATS, as_bytes, check_tensor, required
from ferro_ep.deep_ep._arguments import Bias, Payload, refuse, unpack_bias
from ferro_ep.deep_ep._base import MOST_TOKENS
from ferro_ep.deep_ep._endpoint import Limits
from ferro_ep.deep_ep._schedule import AnyEvent
from ferro_ep.deep_ep.buffers.allocator import BufferAllocator
from ferro_ep.deep_ep.buffers.elastic import ElasticBuffer, EPHandle, checked
from ferro_ep.deep_ep.utils.event import EventOverlap
from ferro_ep.errors import InvalidArgumentError

__all__ = ["EPBuffer", "EPHandle"]

# Transfers take the buffer's first engine, whatever its rows.
_ANY_ROWS = Limits(MOST_TOKENS, 8, 1)

_Tensors = Tensor | Sequence[Tensor]


class EPBuffer(ElasticBuffer):
    """DeepEP's `EPBuffer`. The constructor is collective, and sets up on the current device.

    The tensors of `lb_allocation_plan_or_num_bytes` lie in the shared heap, which grows by their
    size. Spares in any other memory work too, and are staged.
    """

    def __init__(
        self,
        group: AnyGroup,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: BufferAllocator | int = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        plan = lb_allocation_plan_or_num_bytes
        if isinstance(plan, BufferAllocator):
            plan._check_unused()
        lb_bytes = plan.num_bytes if isinstance(plan, BufferAllocator) else plan
        self.num_lb_bytes = as_size("lb_allocation_plan_or_num_bytes", lb_bytes)
        if num_bytes is None:
            num_bytes = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        super().__init__(
            group,
            as_size("num_bytes", num_bytes) + heap_size(self.num_lb_bytes),
            num_max_tokens_per_rank=num_max_tokens_per_rank,
            hidden=hidden,
            num_topk=num_topk,
            deterministic=deterministic,
            allow_hybrid_mode=allow_hybrid_mode,
            allow_multiple_reduction=allow_multiple_reduction,
            prefer_overlap_with_compute=prefer_overlap_with_compute,
            num_allocated_qps=num_allocated_qps,
            num_gpu_timeout_secs=num_gpu_timeout_secs,
            explicitly_destroy=explicitly_destroy,
        )
        self.num_bytes, device = num_bytes, resolve_device(None)
        engine = self._endpoint_that_fits(device, _ANY_ROWS, decodes=False).engine
        domains = engine.domains
        self.num_rdma_ranks = len(set(domains))
        self.num_nvlink_ranks = domains.count(domains[self.rank_idx])
        storage = engine.empty_shared(1, self.num_lb_bytes, torch.uint8)[0]
        self.runtime = SimpleNamespace(lb_storage=storage)
        if isinstance(plan, BufferAllocator):
            plan.materialize(storage)

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def destroy(self) -> None:
        """Waits for all ranks, then frees the memory. The planned tensors stay valid."""
        super().destroy()
        self.runtime.lb_storage = None

    def dispatch(  # type: ignore[override]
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
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """With `defer_epilogue` it returns only the event, and waiting for that gives the rest."""
        result = super().dispatch(
            x,
            topk_idx,
            topk_weights,
            cumulative_local_expert_recv_stats,
            num_experts,
            num_max_tokens_per_rank=num_max_tokens_per_rank,
            expert_alignment=expert_alignment,
            num_sms=num_sms,
            previous_event=previous_event,
            async_with_compute_stream=async_with_compute_stream,
            handle=handle,
            do_handle_copy=do_handle_copy,
            do_cpu_sync=do_cpu_sync,
            do_expand=do_expand,
            do_zero_padding=do_zero_padding,
            use_tma_aligned_col_major_sf=use_tma_aligned_col_major_sf,
        )
        outputs, event = result[:-1], result[-1]
        if not defer_epilogue:
            return result
        event.register_hook_after_wait(lambda: outputs)
        return event

    def combine(  # type: ignore[override]
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: AnyEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
        use_fp32_output: bool = False,
    ) -> Any:
        """With `defer_epilogue` it returns only the event, and waiting for that gives the rest.

        The caller may then compute the bias in between, so the wait adds it to the rounded sums.
        """
        refuse(use_fp32_output=use_fp32_output)
        late = [it for it in unpack_bias(bias) if it is not None] if defer_epilogue else []
        for tensor in late:
            shape = checked(handle)._route.plan.tokens, required("x", x).shape[-1]
            check_tensor("bias", tensor, x.device, shape, (x.dtype,), readable=True)
        out, weights, event = super().combine(
            x,
            handle,
            topk_weights,
            None if defer_epilogue else bias,
            num_sms,
            previous_event=previous_event,
            async_with_compute_stream=async_with_compute_stream,
        )
        if not defer_epilogue:
            return out, weights, event

        def epilogue() -> tuple[Tensor, Tensor | None]:
            for tensor in late:
                out.add_(tensor.detach())
            return out, weights

        event.register_hook_after_wait(epilogue)
        return event

    def lb_get_theoretical_num_sms(self) -> int:
        """The default budget."""
        return self.get_theoretical_num_sms(0, 0)

    def lb_prefetch_weights(
        self,
        redundant_expert_weights: _Tensors,
        expert_weights: _Tensors,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: AnyEvent = None,
    ) -> EventOverlap:
        """Copies each mapped expert's bytes to its spares: see `Balancer.copy_weights`."""
        pairs = _pairs(expert_weights, redundant_expert_weights, _as_bytes)
        return self._transfer(
            _native.copy_weights, pairs, redundancy_mapping, num_sms, previous_event
        )

    def lb_reduce_grads(
        self,
        redundant_expert_grads: _Tensors,
        expert_grads: _Tensors,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: AnyEvent = None,
    ) -> EventOverlap:
        """Adds the spares' gradients to their owners': see `Balancer.sum_gradients`."""
        pairs = _pairs(expert_grads, redundant_expert_grads, _as_floats)
        return self._transfer(
            _native.sum_gradients, pairs, redundancy_mapping, num_sms, previous_event
        )

    def _transfer(
        self,
        call: Callable[[_native.PlanLayout, Tensor, Tensor, Tensor], None],
        pairs: list[tuple[Tensor, Tensor]],
        mapping: Tensor,
        sms: int,
        previous: AnyEvent,
    ) -> EventOverlap:
        device = required("redundancy_mapping", mapping).device
        for own, spares in pairs:
            check_tensor("the experts' tensor", own, device, (None, None))
            shape = (self.num_nvlink_ranks, len(spares))
            check_tensor("redundancy_mapping", mapping, device, shape, (torch.int32,))
        with self._schedule(device, True, previous) as schedule:
            engine = self._endpoint_that_fits(device, _ANY_ROWS, decodes=False).engine
            engine.set_sms(sms or self.lb_get_theoretical_num_sms())
            layout = _native.PlanLayout(engine, Shape(self.num_ranks, 1), 0, 0)
            mapping = schedule.take("redundancy_mapping", mapping)
            for own, spares in pairs:
                call(layout, schedule.take("own", own), schedule.take("spares", spares), mapping)
            return schedule.finish()


def _pairs(
    owned: _Tensors, spares: _Tensors, as_rows: Callable[[Tensor], Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Checks all tensors, so that a refusal comes before any of them is sent."""
    owned, spares = (it if isinstance(it, Sequence) else [it] for it in (owned, spares))
    if len(owned) != len(spares):
        raise InvalidArgumentError(
            f"there are {len(owned)} tensors of experts but {len(spares)} redundant ones; "
            "pass as many"
        )
    pairs = [(as_rows(own), as_rows(spare)) for own, spare in zip(owned, spares, strict=True)]
    for own, spare in pairs:
        check_tensor("a redundant tensor", spare, own.device, (None, own.shape[1]), (own.dtype,))
    return pairs


def _as_rows(tensor: Tensor, dtypes: tuple[torch.dtype, ...] = ()) -> Tensor:
    """A view with a row for each expert."""
    name = "an experts' tensor"
    shape = (None,) * max(required(name, tensor).dim(), 1)
    if not check_tensor(name, tensor, None, shape, dtypes, readable=True).is_contiguous():
        raise InvalidArgumentError(f"{name} is used in place; make it contiguous")
    return tensor.detach().view(len(tensor), math.prod(tensor.shape[1:]))


def _as_floats(tensor: Tensor) -> Tensor:
    return _as_rows(tensor, FLOATS)


def _as_bytes(tensor: Tensor) -> Tensor:
    return as_bytes(_as_rows(tensor))

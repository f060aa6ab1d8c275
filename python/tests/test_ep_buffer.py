"""The drop-in for DeepEP 2.5."""

import pytest
import torch
import torch.distributed as dist

import ferro_ep
from ferro_ep import deep_ep
from ranks import RANKS, collective
from reference import EXPERTS, HIDDEN, MAX_TOKENS, TOPK, Job, assert_same, gather

OWN = 2
MAPPING = [[4, -1], [4, 0], [-1, 3]]


def values(first, count, *shape):
    """A tensor for each of `count` experts or spares, all different."""
    size = torch.Size(shape).numel()
    return torch.arange(first * size, (first + count) * size).view(count, *shape).float()


@collective
def test_weights_reach_their_spares_and_gradients_their_owners(rank):
    plan = deep_ep.BufferAllocator()
    spares, spare_grads = (plan.allocate((2, 40, 8), t) for t in (torch.bfloat16, torch.float32))
    buffer = deep_ep.EPBuffer(dist.group.WORLD, lb_allocation_plan_or_num_bytes=plan)
    assert (spares.device, spares.shape) == (rank.device, (2, 40, 8))
    assert next(iter(buffer._endpoints)).engine.is_shared(spare_grads.data_ptr())

    matrices, scales = values(0, RANKS * OWN, 320).bfloat16(), values(7, RANKS * OWN, 3).int()
    own = slice(rank.index * OWN, (rank.index + 1) * OWN)
    mapping, *owned = rank.take(torch.tensor(MAPPING).int(), matrices[own], scales[own])
    # These are not planned, so they are staged.
    spare_scales = torch.full((2, 3), -1, dtype=torch.int32, device=rank.device)
    spares.fill_(-1)
    buffer.lb_prefetch_weights([spares, spare_scales], owned, mapping).wait()
    for found, every in ((spares.flatten(1), matrices), (spare_scales, scales)):
        untouched = torch.full_like(every[:1], -1)
        assert_same(found, torch.cat([every, untouched])[MAPPING[rank.index]])

    sums = values(50, RANKS * OWN, 40, 8)
    [grads] = rank.take(sums[own].clone())
    spare_grads.copy_(values(2 * rank.index, 2, 40, 8))
    buffer.lb_reduce_grads(spare_grads, grads, mapping, previous_event=buffer.capture()).wait()
    for spare, expert in enumerate(e for row in MAPPING for e in row):
        if expert >= 0:
            sums[expert] += values(spare, 1, 40, 8)[0]
    assert_same(grads, sums[own])

    for message, call in [
        ("as many", lambda: buffer.lb_prefetch_weights([spares], owned, mapping)),
        ("shape", lambda: buffer.lb_prefetch_weights([spares, spares], owned, mapping)),
        ("contiguous", lambda: buffer.lb_reduce_grads(spare_grads, grads.mT, mapping)),
        ("int32", lambda: buffer.lb_reduce_grads(spare_scales, owned[1], mapping)),
        ("redundancy_mapping", lambda: buffer.lb_reduce_grads(spare_grads, grads, mapping[1:])),
        ("new plan", lambda: plan.allocate((1,), torch.int32)),
    ]:
        with pytest.raises(ferro_ep.InvalidArgumentError, match=message):
            call()
    buffer.destroy()


@collective
def test_deferred_calls_give_their_results_at_the_wait(rank):
    job = Job(dtype=torch.float32)
    x, ids, weights = job.inputs(rank)
    buffer = deep_ep.EPBuffer(dist.group.WORLD, None, MAX_TOKENS, HIDDEN, TOPK)
    deferred = {"async_with_compute_stream": True, "defer_epilogue": True}
    event = buffer.dispatch(x, ids, weights, num_experts=EXPERTS, do_expand=True, **deferred)
    rows, _, row_weights, handle = event.wait()
    assert event.wait() is None
    assert_same(rows, gather(job.x, job.expanded(rank.index)))
    assert_same(buffer.dispatch(x, handle=handle, do_expand=True)[0], rows)

    bias = torch.zeros_like(x)
    event = buffer.combine(rows, handle, row_weights, bias, **deferred)
    bias.fill_(3)
    out, out_weights = event.wait()
    assert_same(out, buffer.combine(rows, handle)[0] + 3)
    assert_same(out_weights, weights * (ids >= 0))
    with pytest.raises(ferro_ep.InvalidArgumentError, match="bias"):
        buffer.combine(rows, handle, bias=rows[:, :8], **deferred)
    buffer.destroy()

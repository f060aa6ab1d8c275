"""The drop-in for DeepEP's `HybridEPBuffer`."""

import pytest
import torch
import torch.distributed as dist

import ferro_ep
from ferro_ep import deep_ep
from ferro_ep.deep_ep.hybrid_ep_buffer import indices_to_map
from ranks import RANKS, collective
from reference import (
    EXPERTS,
    HIDDEN,
    LOCAL,
    MAX_TOKENS,
    Job,
    assert_same,
    gather,
    quantized,
)


def new_buffer(local_experts=LOCAL):
    return deep_ep.HybridEPBuffer(dist.group.WORLD, HIDDEN, MAX_TOKENS, local_experts)


def dense(ids, weights):
    probs = torch.zeros(len(ids), EXPERTS)
    for token, slot in (ids >= 0).nonzero().tolist():
        probs[token, ids[token, slot]] = weights[token, slot]
    return probs


def probs_of(job, places):
    return torch.tensor([0 if at is None else job.weights[at[0]][at[1:]] for at in places])


def padded_counts(job, rank, alignment):
    return [len(rows) + -len(rows) % alignment for rows in job.by_expert(rank)]


def drop_past(job, budgets, alignment):
    for rank, rows in enumerate(budgets):
        for source, token, slot in filter(None, job.expanded(rank, alignment)[rows:]):
            job.ids[source][token, slot] = -1


def assert_combines(buffer, job, rank, handle, rows, probs):
    """Rows of whole numbers add up exactly, in any order."""
    own = job.ids[rank.index]
    out, out_probs = buffer.combine_with_unpermute(hidden=rows, probs=probs, handle=handle)
    assert_same(out, job.x[rank.index] * (own >= 0).sum(1, keepdim=True))
    assert_same(out_probs, dense(own, job.weights[rank.index]))


def whole_job(seed=0):
    job = Job(seed=seed)
    job.x = [(x * 4).round() for x in job.x]
    return job


@pytest.mark.parametrize("form", ["weights", "ids", "map", "own map"])
@collective
def test_every_form_of_routing_gives_the_same_rows(rank, form):
    job, buffer = whole_job(), new_buffer()
    x, ids, weights = job.inputs(rank)
    routing_map, probs = indices_to_map(ids, weights, len(ids), EXPERTS)
    assert_same(probs, dense(ids.cpu(), weights.cpu()))
    routing = {
        "weights": {"topk_idx": ids, "topk_weights": weights, "num_of_experts": EXPERTS},
        "ids": {"topk_idx": ids.short(), "probs": probs, "num_of_experts": EXPERTS},
        "map": {"routing_map": routing_map, "probs": probs},
        # Only the map says which probabilities count.
        "own map": {"routing_map": probs > 0, "probs": probs.masked_fill(probs == 0, 9)},
    }[form]
    rows, row_probs, scales, counts, handle = buffer.dispatch_with_permute(
        hidden=x, pad_multiple=8, **routing
    )
    ids.fill_(0)
    places = job.expanded(rank.index, 8)
    assert_same(rows, gather(job.x, places))
    assert_same(row_probs, probs_of(job, places))
    assert (counts.device.type, counts.dtype) == ("cpu", torch.int64)
    assert counts.tolist() == padded_counts(job, rank.index, 8)
    assert (scales, handle[-1].tolist()) == (None, [0])
    assert_combines(buffer, job, rank, handle, rows, row_probs)

    again = buffer.dispatch_with_permute(hidden=-x, handle=handle, num_permuted_tokens=counts.sum())
    assert_same(again[0], -rows)
    assert again[1] is None
    again = buffer.dispatch_with_permute(hidden=x, probs=2 * probs, handle=handle)
    assert_same(again[1], 2 * row_probs)


@collective
def test_slots_past_the_budget_are_dropped_and_flagged(rank):
    job, buffer, budgets = whole_job(), new_buffer(), (200, 40, 0)
    x, ids, weights = job.inputs(rank)
    routing_map, probs = indices_to_map(ids, weights, len(ids), EXPERTS)
    rows, row_probs, _, counts, handle = buffer.dispatch_with_permute(
        hidden=x,
        routing_map=routing_map,
        probs=probs,
        pad_multiple=8,
        num_permuted_tokens=budgets[rank.index],
        non_blocking=True,
    )
    drop_past(job, budgets, 8)
    assert (handle[-1].dtype, handle[-1].tolist()) == (torch.int32, [rank.index > 0])
    assert (len(rows), counts.device, counts.dtype) == (budgets[rank.index], x.device, torch.int64)
    assert counts.tolist() == padded_counts(job, rank.index, 8)
    if places := job.expanded(rank.index, 8):
        assert_same(rows[: len(places)], gather(job.x, places))
        assert_same(row_probs[: len(places)], probs_of(job, places))
    assert_combines(buffer, job, rank, handle, rows, row_probs)
    buffer.poll()


@collective
def test_fp8_rows_keep_their_scales(rank):
    job, buffer = Job(), new_buffer()
    values, scales = zip(*(quantized(x, False) for x in job.x), strict=True)
    values = [x.view(torch.uint8) for x in values]
    x, own_scales, ids = rank.take(values[rank.index], scales[rank.index], job.ids[rank.index])
    rows, _, row_scales, _, _ = buffer.dispatch_with_permute(
        hidden=x, scaling_factor=own_scales, topk_idx=ids, num_of_experts=EXPERTS, use_fp8=True
    )
    assert_same(rows, gather(values, job.expanded(rank.index)))
    assert_same(row_scales, gather(scales, job.expanded(rank.index)))


@collective
def test_a_token_with_more_than_32_experts_is_reported(rank):
    buffer, x = new_buffer(11), torch.ones(2, HIDDEN, dtype=torch.bfloat16, device=rank.device)
    routing_map = torch.ones(2, 11 * RANKS, dtype=torch.bool, device=rank.device)
    routing_map[0, 0] = False
    with pytest.raises(ferro_ep.ExpertIdError, match="token 1") as caught:
        buffer.dispatch_with_permute(hidden=x, routing_map=routing_map)
    assert caught.value.result[3].tolist() == [RANKS * (rank.index > 0)] + [RANKS] * 10


@collective
def test_bad_arguments_are_refused_before_anything_is_sent(rank):
    job, buffer = whole_job(), new_buffer()
    x, ids, weights = job.inputs(rank)
    routing = {"topk_idx": ids, "topk_weights": weights, "num_of_experts": EXPERTS}
    rows, probs, _, _, handle = buffer.dispatch_with_permute(hidden=x, **routing)
    for message, options in {
        "no routing": {},
        "ranks of 4": {**routing, "num_of_experts": 2 * EXPERTS},
        "routing_map has type": {"routing_map": ids},
        "probs has shape": {**routing, "probs": weights},
        "cannot count": {**routing, "non_blocking": True},
        "multiple of pad_multiple": {**routing, "num_permuted_tokens": 9, "pad_multiple": 8},
        "the handle has": {"handle": handle, "num_permuted_tokens": len(rows) + 1},
        "the handle is a": {"handle": (ids,)},
    }.items():
        with pytest.raises(ferro_ep.InvalidArgumentError, match=message):
            buffer.dispatch_with_permute(hidden=x, **options)
    with pytest.raises(ferro_ep.InvalidArgumentError, match="probs has shape"):
        buffer.combine_with_unpermute(hidden=rows, probs=probs[1:], handle=handle)
    with pytest.raises(ferro_ep.UnsupportedError, match="dispatch_with_permute"):
        buffer.dispatch(x)
    assert_combines(buffer, job, rank, handle, rows, probs)


@pytest.mark.gpu_only
@collective
def test_a_graph_replays_with_new_routing_and_overflow(rank):
    buffer, inputs, budgets = new_buffer(), whole_job().inputs(rank), (200, 64, 200)

    def step(x, ids, weights):
        routing_map, probs = indices_to_map(ids, weights, len(ids), EXPERTS)
        rows, probs, _, _, handle = buffer.dispatch_with_permute(
            hidden=x,
            routing_map=routing_map,
            probs=probs,
            num_permuted_tokens=budgets[rank.index],
            non_blocking=True,
        )
        return *buffer.combine_with_unpermute(hidden=rows, probs=probs, handle=handle), handle[-1]

    step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, probs, overflow = step(*inputs)
    for seed in (1, 2):
        job = whole_job(seed)
        for tensor, values in zip(inputs, job.inputs(rank), strict=True):
            tensor.copy_(values)
        graph.replay()
        assert overflow.item() == (len(job.expanded(rank.index)) > budgets[rank.index])
        drop_past(job, budgets, 1)
        own = job.ids[rank.index]
        assert_same(out, job.x[rank.index] * (own >= 0).sum(1, keepdim=True))
        assert_same(probs, dense(own, job.weights[rank.index]))
    buffer.poll()

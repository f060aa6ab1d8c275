"""The drop-in for DeepEP V1's low-latency mode."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ferro_ep
from ferro_ep import deep_ep
from ranks import RANKS, collective, domains
from reference import (
    EXPERTS,
    HIDDEN,
    LOCAL,
    MAX_TOKENS,
    Job,
    assert_same,
    gather,
    ordered_sum,
    packed_exponents,
    quantized,
    rows_like,
)

CAPACITY = RANKS * MAX_TOKENS
LIMITS = (MAX_TOKENS, EXPERTS)
NOBODY = RANKS


def new_buffer(**options):
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, RANKS, EXPERTS)
    return deep_ep.Buffer(dist.group.WORLD, 0, size, low_latency_mode=True, **options)


def exact_inputs(job, rank):
    """With weights whose products are exact, so that a fused multiply-add changes nothing."""
    x, ids, weights = job.inputs(rank)
    return x, ids, weights.bfloat16().float()


def weighted_copies(x, ids, weights):
    """The result if every expert returns its rows.

    Each domain rounds its sum once, and the sums are added in the order of their last slots.
    """

    def total(row, ids, weights):
        terms = {}
        for expert, weight in zip(ids, weights, strict=True):
            if expert >= 0:
                domain = domains()[expert // LOCAL]
                terms[domain] = [*terms.pop(domain, []), weight * row]
        return ordered_sum((ordered_sum(it, x) for it in terms.values()), x)

    tokens = zip(x.cpu().float(), ids.tolist(), weights.cpu(), strict=True)
    return rows_like(x, [total(*token) for token in tokens])


@pytest.mark.parametrize("payload", ["bf16", "fp8", "rounded", "ue8m0"])
@collective
def test_dispatch_fills_each_expert_s_rows(rank, payload):
    job, buffer = Job(), new_buffer()
    x, ids, _ = job.inputs(rank)
    stats = torch.ones(LOCAL, dtype=torch.int32, device=rank.device)
    rounded = payload in ("rounded", "ue8m0")
    options = {
        "use_fp8": payload != "bf16",
        "round_scale": rounded,
        "use_ue8m0": payload == "ue8m0",
    }
    out, counts, handle, event, hook = buffer.low_latency_dispatch(
        x, ids, *LIMITS, stats, async_finish=True, **options
    )
    event.current_stream_wait()
    rows, scales = (out, None) if payload == "bf16" else out
    tokens, ranges, *sizes = handle
    assert (rows.shape, sizes, hook) == (
        (LOCAL, CAPACITY, HIDDEN),
        [MAX_TOKENS, HIDDEN, EXPERTS],
        None,
    )
    for expert, places in enumerate(job.by_expert(rank.index)):
        count, wanted = len(places), gather(job.x, places)
        assert counts[expert] == stats[expert] - 1 == count
        assert tokens[expert, :count].tolist() == [token for _, token, _ in places]
        sources = [source for source, *_ in places]
        spans = [sum(s < r for s in sources) << 32 | sources.count(r) for r in range(RANKS)]
        assert ranges[expert].tolist() == spans
        if scales is not None:
            wanted, factors = quantized(wanted, rounded)
            factors = packed_exponents(factors) if payload == "ue8m0" else factors
            assert_same(scales[expert, :count], factors)
            assert scales.stride() == (CAPACITY * factors.shape[1], 1, CAPACITY)
        assert_same(rows[expert, :count], wanted)
    buffer.destroy()


@collective
def test_combine_weights_and_rounds_once(rank):
    buffer, (x, ids, weights) = new_buffer(), exact_inputs(Job(), rank)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, *LIMITS, use_fp8=False)
    wanted = weighted_copies(x, ids, weights)
    assert_same(buffer.low_latency_combine(rows, ids, weights, handle)[0], wanted)

    out = torch.empty_like(x)
    buffer.get_next_low_latency_combine_buffer(handle).copy_(rows * 2)
    assert buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True, out=out)[0] is out
    assert_same(out, wanted * 2)

    ids[:, 0] = -1
    found = buffer.low_latency_combine(rows, ids, weights, handle)[0]
    assert_same(found, weighted_copies(x, ids, weights))
    buffer.destroy()


@collective
def test_a_limit_past_the_latency_protocol_s_is_served_too(rank):
    buffer, (x, ids, weights) = new_buffer(), exact_inputs(Job(), rank)
    with pytest.warns(RuntimeWarning, match="slower throughput protocol"):
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, 5000, EXPERTS, use_fp8=False, return_recv_hook=True
        )
    hook()
    found = buffer.low_latency_combine(rows, ids, weights, handle)[0]
    assert_same(found, weighted_copies(x, ids, weights))
    buffer.destroy()


@collective
def test_hooks_interleave_two_batches(rank):
    buffer, batches = new_buffer(), [exact_inputs(Job(seed=seed), rank) for seed in (1, 2)]
    stats = torch.zeros(LOCAL, dtype=torch.int32, device=rank.device)
    options = {"use_fp8": False, "return_recv_hook": True}
    sent = [buffer.low_latency_dispatch(x, ids, *LIMITS, stats, **options) for x, ids, _ in batches]
    sums = []
    for (_, ids, weights), (rows, _, handle, _, hook) in zip(batches, sent, strict=True):
        hook()
        hook()
        sums.append(buffer.low_latency_combine(rows, ids, weights, handle, return_recv_hook=True))
    for batch, (out, _, hook) in zip(batches, sums, strict=True):
        hook()
        assert_same(out, weighted_copies(*batch))
    assert_same(stats, sent[0][1] + sent[1][1])
    buffer.destroy()


@collective
def test_options_that_would_change_a_result_raise(rank):
    buffer, (x, ids, weights) = new_buffer(), Job().inputs(rank)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(
        x, ids, *LIMITS, use_fp8=False, use_mxfp4=False
    )
    for option in ("use_mxfp4", "dispatch_wait_recv_cost_stats"):
        with pytest.raises(NotImplementedError, match=option):
            buffer.low_latency_dispatch(x, ids, *LIMITS, **{option: True})
    for option in ("use_logfmt", "combine_wait_recv_cost_stats"):
        with pytest.raises(NotImplementedError, match=option):
            buffer.low_latency_combine(rows, ids, weights, handle, **{option: True})
    with pytest.raises(ValueError, match="round_scale"):
        buffer.low_latency_dispatch(x, ids, *LIMITS, use_ue8m0=True)
    with pytest.raises(ValueError, match="an event or a hook"):
        buffer.low_latency_dispatch(x, ids, *LIMITS, async_finish=True, return_recv_hook=True)
    with pytest.raises(ValueError, match="enable_shrink"):
        buffer.low_latency_clean_mask_buffer()
    buffer.destroy()


def assert_round_trip(buffer, rank, masked):
    job = Job((20, 9, 31))
    x, ids, weights = exact_inputs(job, rank)
    rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, *LIMITS, use_fp8=False)
    out = buffer.low_latency_combine(rows, ids, weights, handle)[0]
    status = torch.empty(RANKS, dtype=torch.int32, device=rank.device)
    buffer.low_latency_query_mask_buffer(status)
    assert status.tolist() == [peer == masked for peer in range(RANKS)]
    assert counts.tolist() == [
        sum(source != masked for source, *_ in places) for places in job.by_expert(rank.index)
    ]
    assert_same(out, weighted_copies(x, ids, weights * (ids // LOCAL != masked)))


@pytest.mark.parametrize("cause", ["update", "dispatch", "clean"])
@collective
def test_ranks_carry_on_without_a_masked_one_and_take_it_back(rank, cause):
    with mock.patch.dict(os.environ, FERRO_EP_TIMEOUT="2"):
        buffer = new_buffer(enable_shrink=True)
    assert_round_trip(buffer, rank, masked=NOBODY)
    dist.barrier()
    if rank.index != 1:
        if cause == "update":
            buffer.low_latency_update_mask_buffer(1, True)
        elif cause == "clean":
            buffer.clean_low_latency_buffer(MAX_TOKENS, HIDDEN, EXPERTS)
        if cause != "dispatch":
            with pytest.raises(NotImplementedError, match="clean_mask_buffer"):
                buffer.low_latency_update_mask_buffer(1, False)
        assert_round_trip(buffer, rank, masked=1)
    dist.barrier()
    buffer.low_latency_clean_mask_buffer()
    assert_round_trip(buffer, rank, masked=NOBODY)
    buffer.destroy()


@pytest.mark.parametrize("lost", ["ended", "busy"])
@collective
def test_the_survivors_alone_clean_their_masks(rank, lost):
    with mock.patch.dict(os.environ, FERRO_EP_TIMEOUT="1" if lost == "busy" else "30"):
        buffer = new_buffer(enable_shrink=True)
    dist.barrier()
    if (rank.index, lost) == (0, "ended"):
        buffer._roll_call.close()
    if rank.index != 0:
        started = time.monotonic()
        buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        assert time.monotonic() - started < 20
        buffer.low_latency_update_mask_buffer(0, True)
        assert_round_trip(buffer, rank, masked=0)
    dist.barrier()
    if (rank.index, lost) == (0, "busy"):
        # It must not take the others for lost, and mask them.
        with pytest.raises(ferro_ep.RankTimeoutError, match="rank 1, 2"):
            buffer.low_latency_clean_mask_buffer()
    dist.barrier()
    buffer.destroy()


@collective
def test_the_first_dispatch_may_exceed_the_usual_limits_of_masks(rank):
    buffer, (x, ids, weights) = new_buffer(enable_shrink=True), exact_inputs(Job((600, 1, 2)), rank)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 600, EXPERTS, use_fp8=False)
    found = buffer.low_latency_combine(rows, ids, weights, handle)[0]
    assert_same(found, weighted_copies(x, ids, weights))
    with pytest.raises(ValueError, match="first dispatch the largest"):
        buffer.low_latency_dispatch(x, ids, 601, EXPERTS)
    buffer.low_latency_clean_mask_buffer()
    assert_round_trip(buffer, rank, masked=NOBODY)
    buffer.destroy()


@pytest.mark.gpu_only
@collective
def test_a_graph_replays_with_new_routing(rank):
    buffer, graph, inputs = new_buffer(), torch.cuda.CUDAGraph(), exact_inputs(Job(), rank)

    def round_trip(x, ids, weights):
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, *LIMITS, use_fp8=False, return_recv_hook=True
        )
        hook()
        return buffer.low_latency_combine(rows, ids, weights, handle)[0]

    round_trip(*inputs)
    with torch.cuda.graph(graph):
        out = round_trip(*inputs)
    for seed in range(1, 6):
        for held, new in zip(inputs, exact_inputs(Job(seed=seed), rank), strict=True):
            held.copy_(new)
        graph.replay()
        assert_same(out, weighted_copies(*inputs))
    buffer.destroy()

"""Combines whose addends travel as FP8, or whose rows are still being produced."""

import pytest
import torch
import torch.distributed as dist

import ferro_ep
from ferro_ep import deep_ep
from layer import SHARED, new_buffer, slow_producer
from ranks import RANKS, collective
from reference import EXPERTS, HIDDEN, LOCAL, MAX_TOKENS, Job, assert_same

MODES = pytest.mark.parametrize(
    "mode", [SHARED, {"mode": "latency"}], ids=["throughput", "latency"]
)
BLOCK, THRESHOLD = 16, 3


@MODES
@collective
def test_an_fp8_combine_keeps_to_its_stated_error(rank, mode):
    x, ids, weights = Job().inputs(rank)
    with new_buffer(rank, **mode) as buffer, torch.no_grad():
        rows, plan = buffer.dispatch(x, ids, weights)
        exact, found = buffer.combine(rows, plan), buffer.combine(rows, plan, as_fp8=True)
        assert_same(buffer.start_combine(rows, plan, as_fp8=True).finish(), found)
        # All addends of a token have the same sign here, so their errors add up to the sum's.
        assert ((found - exact).abs() <= exact.abs() * (1 / 16 + 1 / 64) + 1e-4).all()
        assert not len(x) or not torch.equal(found, exact)
        with torch.enable_grad(), pytest.raises(ferro_ep.InvalidArgumentError, match="gradient"):
            buffer.combine(rows.requires_grad_(), plan, as_fp8=True)


@MODES
@collective
def test_rows_are_read_only_once_they_are_produced(rank, mode):
    with new_buffer(rank, **mode) as buffer:
        source, plan = buffer.dispatch(*Job().inputs(rank))
        wanted, rows = buffer.combine(source, plan), torch.full_like(source, torch.nan)
        counters = torch.zeros(1, -(-len(rows) // BLOCK), dtype=torch.int32, device=rank.device)
        pieces = list(zip(rows.split(BLOCK), source.split(BLOCK), counters[0], strict=True))
        with slow_producer(pieces[::-1], THRESHOLD):
            found = buffer.combine(rows, plan, when_produced=(counters, BLOCK, THRESHOLD))
        assert_same(found, wanted)
        with pytest.raises(ferro_ep.InvalidArgumentError, match="cannot be copied"):
            buffer.combine(rows.t().contiguous().t(), plan, when_produced=(counters, BLOCK, 1))


@pytest.mark.parametrize("hook", [False, True], ids=["whole", "hook"])
@pytest.mark.parametrize("by_block", [True, False], ids=["comp_signal", "src_signals"])
@collective
def test_the_drop_in_overlaps_a_combine_with_its_producer(rank, by_block, hook):
    buffer, (x, ids, weights) = deep_ep.Buffer(dist.group.WORLD), Job().inputs(rank)
    source, counts, handle, *_ = buffer.low_latency_dispatch(
        x, ids, MAX_TOKENS, EXPERTS, use_fp8=False
    )
    wanted = buffer.low_latency_combine(source, ids, weights, handle)[0]
    rows, block = torch.full_like(source, torch.nan), BLOCK if by_block else RANKS * MAX_TOKENS
    blocks = [[it for expert in whole for it in expert.split(block)] for whole in (rows, source)]
    signal = torch.zeros(len(blocks[0]) + 5, dtype=torch.int32, device=rank.device)
    if by_block:
        options = {"comp_signal": signal, "block_m": BLOCK, "threshold": THRESHOLD, "num_sms": 3}
        options["packed_recv_count"] = counts
    else:
        assert len(blocks[0]) == LOCAL
        options = {"src_signals": signal.view(torch.uint32), "src_signal_expect_value": THRESHOLD}

    def combine(rows, **more):
        return buffer.low_latency_combine(rows, ids, weights, handle, **more)

    assert_same(combine(source, overlap=False, **options)[0], wanted)
    with slow_producer(list(zip(*blocks, signal, strict=False)), THRESHOLD):
        found, _, receive = combine(rows, overlap=True, return_recv_hook=hook, **options)
        if hook:
            receive()
    assert_same(found, wanted)
    assert found.shape == (len(x), HIDDEN)
    with pytest.raises(ferro_ep.InvalidArgumentError, match="needs one signal"):
        combine(rows, overlap=True)
    buffer.destroy()

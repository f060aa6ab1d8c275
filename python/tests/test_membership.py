"""Ranks that join, and buffers that sleep. A newcomer is a rank that has dropped its buffer."""

import functools

import pytest
import torch
import torch.distributed as dist

import ferro_ep
from ferro_ep import deep_ep
from layer import SHARED, new_buffer
from ranks import RANKS, collective, topology
from reference import EXPERTS, HIDDEN, LOCAL, MAX_TOKENS, TOPK, Job

MODES = pytest.mark.parametrize(
    "mode", [SHARED, {"mode": "latency"}], ids=["throughput", "latency"]
)
LAST = RANKS - 1
ROWS = RANKS * MAX_TOKENS * TOPK


def native(buffer, x, ids, weights):
    return buffer.combine(*buffer.dispatch(x, ids, weights))


def low_latency(buffer, x, ids, weights):
    rows, _, handle, *_ = buffer.low_latency_dispatch(x, ids, MAX_TOKENS, EXPERTS, use_fp8=False)
    return buffer.low_latency_combine(rows, ids, weights, handle)[0]


def elastic(buffer, x, ids, weights):
    options = {"num_experts": EXPERTS, "do_cpu_sync": False}
    rows, ids, weights, handle, _ = buffer.dispatch(x, ids, weights, **options)
    return buffer.combine((rows * (weights * (ids >= 0)).sum(1, keepdim=True)).bfloat16(), handle)[
        0
    ]


class Step:
    """A layer of experts that return their rows. On a GPU it is a graph, which is captured once."""

    def __init__(self, rank, layer, buffer):
        self._inputs, self._graph = Job().inputs(rank), None
        self._run = functools.partial(layer, buffer, *self._inputs)
        if rank.device.type == "cuda":
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._out = self._run()

    def check(self, experts=EXPERTS):
        x, ids, weights = self._inputs
        x.normal_()
        if self._graph is not None:
            self._graph.replay()
        out = self._run() if self._graph is None else self._out
        wanted = x * (weights * ((ids >= 0) & (ids < experts))).sum(1, keepdim=True)
        torch.testing.assert_close(out.float(), wanted, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("nodes", ["auto", "nolocal"])
@MODES
@collective
def test_a_newcomer_takes_a_rank_and_graphs_stay_valid(rank, mode, nodes):
    with topology(nodes, "auto"):
        buffer = new_buffer(rank, max_rows=ROWS, **mode)
        step = Step(rank, native, buffer)
        for lost in (0, LAST):
            step.check()
            group = dist.new_group()
            if rank.index == lost:
                buffer.synchronize()
                del step, buffer
                buffer = new_buffer(rank, max_rows=ROWS, join=(lost, RANKS), group=group, **mode)
                step = Step(rank, native, buffer)
            else:
                buffer.regroup(group)
        step.check()
        buffer.close()


@MODES
@collective
def test_a_rank_is_absent_and_joins_later(rank, mode):
    first = dist.new_group(range(LAST))
    options = {"max_rows": ROWS, "join": (rank.index, RANKS), **mode}
    if rank.index == LAST:
        dist.barrier()
        buffer = new_buffer(rank, **options)
        step = Step(rank, native, buffer)
    else:
        buffer = new_buffer(rank, group=first, **options)
        step = Step(rank, native, buffer)
        step.check(LAST * LOCAL)
        assert buffer.masked_ranks() == [LAST]
        dist.barrier()
        buffer.regroup(dist.group.WORLD)
    step.check()
    assert buffer.masked_ranks() == []
    buffer.close()


@collective
def test_survivors_close_without_a_dead_rank(rank):
    buffer, survivors = new_buffer(rank), dist.new_group(range(LAST))
    if rank.index != LAST:
        buffer.regroup(survivors, dead=[LAST])
        buffer.limited(8).close()
        with pytest.raises(ferro_ep.InvalidArgumentError, match="closed"):
            buffer.poll()
    dist.barrier()


@MODES
@collective
def test_a_suspended_buffer_refuses_calls_and_resumes_on_a_new_group(rank, mode):
    with new_buffer(rank, max_rows=ROWS, **mode) as buffer:
        step = Step(rank, native, buffer)
        for group in (None, dist.new_group()):
            step.check()
            native(buffer, *Job().inputs(rank))
            buffer.suspend()
            assert buffer.is_suspended
            with pytest.raises(ferro_ep.InvalidArgumentError, match="suspended; resume"):
                buffer.dispatch(*Job().inputs(rank))
            with buffer.shared_memory():
                assert not buffer.is_shared(torch.zeros(4 << 20, device=rank.device))
            buffer.resume(group)
        step.check()
        with pytest.raises(ferro_ep.InvalidArgumentError, match="not suspended"):
            buffer.resume()


@collective
def test_a_suspend_that_would_lose_a_tensor_is_refused_on_all_ranks(rank):
    with new_buffer(rank, **SHARED) as buffer:
        rows, plan = buffer.dispatch(*Job().inputs(rank))
        assert buffer.is_shared(rows)
        before = rows.clone()
        if rank.index != 0:
            rows = before
        with pytest.raises(ferro_ep.Error, match="would lose them"):
            buffer.suspend()
        assert not buffer.is_suspended
        assert torch.equal(rows, before)
        buffer.combine(rows, plan)
        del rows
        buffer.suspend()
        buffer.resume()
        assert buffer.is_shared(buffer.dispatch(*Job().inputs(rank))[0])


def v1(new, group, **options):
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, RANKS, EXPERTS)
    return new(deep_ep.Buffer)(group, 0, size, low_latency_mode=True, **options), low_latency


def v2(new, group):
    limits = {"num_max_tokens_per_rank": MAX_TOKENS, "hidden": HIDDEN, "num_topk": TOPK}
    return new(deep_ep.ElasticBuffer)(group, **limits), elastic


DROP_INS = {"v1": v1, "shrinking": functools.partial(v1, enable_shrink=True), "v2": v2}


@pytest.mark.parametrize("sleeps", [False, True], ids=["regroup", "resume"])
@pytest.mark.parametrize("kind", DROP_INS)
@collective
def test_the_drop_in_takes_a_newcomer(rank, kind, sleeps):
    buffer, layer = DROP_INS[kind](lambda it: it, dist.group.WORLD)
    step = Step(rank, layer, buffer)
    step.check()
    if sleeps:
        buffer.suspend()
        with pytest.raises(ferro_ep.InvalidArgumentError, match="suspended; resume"):
            layer(buffer, *Job().inputs(rank))
    group = dist.new_group()
    if rank.index == LAST:
        del step, buffer
        buffer, _ = DROP_INS[kind](lambda it: it.join, group)
        step = Step(rank, layer, buffer)
    else:
        (buffer.resume if sleeps else buffer.regroup)(group)
    step.check()
    assert buffer.group is group
    if kind == "shrinking":
        buffer.low_latency_clean_mask_buffer()
        step.check()
    buffer.destroy()


@collective
def test_a_newcomer_shares_the_heap_of_every_engine(rank):
    def wide_rows(buffer):
        x, ids, weights = Job().inputs(rank)
        rows = buffer.dispatch(x.repeat(1, 4), ids, weights, num_experts=EXPERTS)[0]
        assert all(it.engine.is_shared(rows.data_ptr()) for it in buffer._endpoints if it.lender)
        return rows.clone()

    buffer, _ = v2(lambda it: it, dist.group.WORLD)
    before = wide_rows(buffer)
    assert any(it.lender for it in buffer._endpoints)
    buffer.suspend()
    if rank.index == 0:
        buffer, _ = v2(lambda it: it.join, dist.group.WORLD)
    else:
        buffer.resume()
    assert torch.equal(wide_rows(buffer), before)
    buffer.destroy()

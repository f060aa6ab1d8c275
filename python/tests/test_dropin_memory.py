"""When the drop-in takes its memory, and how much."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ferro_ep import _native, deep_ep
from ranks import RANKS, collective
from reference import EXPERTS, HIDDEN, LOCAL, MAX_TOKENS, TOPK, Job


def copies(ids):
    return sum((ids // LOCAL == owner).any(1, keepdim=True) for owner in range(RANKS))


@collective
def test_larger_shapes_share_the_first_heap(rank):
    buffer, kept = deep_ep.ElasticBuffer(dist.group.WORLD, 32 << 20, 0, MAX_TOKENS), []
    x, ids, _ = Job((5, 9, 2), dtype=torch.float32).inputs(rank)
    for width, slots in ((1, 1), (1, 3), (2, 1), (2, 3)):
        wide = x.repeat(1, width)
        rows, *_, handle, _ = buffer.dispatch(wide, ids.repeat(1, slots), num_experts=EXPERTS)
        kept.append((wide, rows, handle))
    engines = [endpoint.engine for endpoint in buffer._endpoints]
    assert [engine.heap_bytes for engine in engines] == [32 << 20, 0, 0]
    for wide, rows, handle in kept:
        assert engines[0].is_shared(rows.data_ptr())
        torch.testing.assert_close(buffer.combine(rows, handle)[0], wide * copies(ids))
    buffer.destroy()


@collective
def test_v1_reads_its_shape_from_the_size_hint(rank):
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, RANKS, EXPERTS)
    for other_size in (1 << 30, size + 128):
        assert not deep_ep.Buffer(dist.group.WORLD, 0, other_size, low_latency_mode=True)._endpoints
    buffer = deep_ep.Buffer(dist.group.WORLD, 0, size, low_latency_mode=True)
    assert [endpoint.limits for endpoint in buffer._endpoints] == [(MAX_TOKENS, HIDDEN, 12)]
    buffer.destroy()


@pytest.mark.parametrize("limit", [MAX_TOKENS, 1024, 2048])
@collective
def test_v2_sets_nothing_up_after_its_constructor(rank, limit):
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, None, 0, limit, HIDDEN, TOPK)
    x, ids, _ = Job().inputs(rank)

    def round_trip(**options):
        rows, *_, handle, _ = buffer.dispatch(x, ids, num_experts=EXPERTS, **options)
        return buffer.combine(rows, handle)[0]

    with mock.patch.object(_native, "Engine", side_effect=AssertionError("a late set-up")):
        if x.is_cuda:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                replayed = round_trip(do_cpu_sync=False)
            graph.replay()
            torch.testing.assert_close(replayed, x * copies(ids))
        for waits in (False, True):
            torch.testing.assert_close(round_trip(do_cpu_sync=waits), x * copies(ids))
    buffer.destroy()

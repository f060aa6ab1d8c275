"""Graphs, streams and the caching allocator."""

import functools
import gc
import time

import pytest
import torch
import torch.distributed as dist

import ferro_ep
from layer import SHARED, assert_close, dense_step, layer, leaves, new_buffer, step
from ranks import collective
from reference import HIDDEN, Job, assert_same, gather

pytestmark = pytest.mark.gpu_only

HALF_A_SECOND = 10**9


@pytest.mark.parametrize("mode", [SHARED, {"mode": "latency"}], ids=["throughput", "latency"])
@collective
def test_a_graph_replays_forward_and_backward_with_new_routing(rank, mode):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with new_buffer(rank, expert_alignment=8, **mode) as buffer:
        function = functools.partial(layer, buffer)
        with torch.cuda.stream(side):
            inputs = leaves(Job((20, 7, 33)), rank)
            step(function, *inputs)
        with torch.cuda.graph(graph, stream=side):
            found = step(function, *inputs)
        for seed in (1, 2, 3):
            job = Job((20, 7, 33), seed)
            for held, new in zip(inputs[:3], job.inputs(rank), strict=True):
                held.detach().copy_(new)
            graph.replay()
            # An eager call in between must not get the graph's memory.
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                eager = step(function, *leaves(Job(), rank))
            torch.cuda.synchronize()
            assert_close(found, dense_step(job, rank))
            assert_close(eager, dense_step(Job(), rank))


@collective
def test_calls_follow_the_current_stream(rank):
    job, side = Job(), torch.cuda.Stream()
    x, ids, _ = job.inputs(rank)
    late = torch.zeros_like(x)
    with new_buffer(rank, max_rows=200, **SHARED) as buffer:
        buffer.dispatch(late, ids)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(HALF_A_SECOND)
            rows, _ = buffer.dispatch(late.copy_(x), ids)
            wanted = gather(job.x, job.expanded(rank.index))
            assert_same(rows[: len(wanted)], wanted)


@collective
def test_record_stream_protects_a_shared_output(rank):
    job, side = Job(), torch.cuda.Stream()
    x, ids, _ = job.inputs(rank)
    zeros = torch.zeros_like(x)
    with new_buffer(rank, max_rows=200, **SHARED) as buffer:
        rows, _ = buffer.dispatch(x, ids)
        assert buffer.is_shared(rows)
        address, copy = rows.data_ptr(), torch.empty_like(rows)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(HALF_A_SECOND)
            copy.copy_(rows)
        rows.record_stream(side)
        del rows
        rows, _ = buffer.dispatch(zeros, ids)
        assert buffer.is_shared(rows)
        assert rows.data_ptr() != address
        torch.cuda.synchronize()
    wanted = gather(job.x, job.expanded(rank.index))
    assert_same(copy[: len(wanted)], wanted)


@collective
def test_a_gemm_writes_into_the_heap_and_spills_when_it_is_full(rank):
    x, ids, weights = Job().inputs(rank)
    identity = torch.eye(HIDDEN, dtype=x.dtype, device=rank.device)
    with new_buffer(rank, max_rows=(6 << 20) // (2 * HIDDEN), **SHARED) as buffer:
        rows, plan = buffer.dispatch(x, ids, weights)
        ordinary = rows @ identity
        with buffer.shared_memory(), buffer.shared_memory():
            outputs = [rows @ identity for _ in range(6)]
        assert [buffer.is_shared(out) for out in outputs] == [True] * 4 + [False] * 2
        assert not buffer.is_shared(ordinary)
        wanted = buffer.combine(ordinary, plan)
        for out in outputs:
            assert_same(buffer.combine(out, plan), wanted)


@collective
def test_a_collected_buffer_neither_waits_nor_breaks_a_capture(rank):
    buffers = [new_buffer(rank, **SHARED) for _ in range(2)]
    for index in range(2):
        buffers[index].dispatch(*Job().inputs(rank))
    counter, graph = torch.zeros(1, device=rank.device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1
        buffers.pop()
        gc.collect()
        ferro_ep.release_dropped()
        counter += 1
    graph.replay()
    assert counter.item() == 2

    torch.cuda._sleep(2 * HALF_A_SECOND)
    started = time.monotonic()
    buffers.pop()
    assert time.monotonic() - started < 0.2
    assert not torch.cuda.current_stream().query()

    dist.barrier()
    reserved = torch.cuda.memory_reserved()
    ferro_ep.release_dropped()
    assert reserved - torch.cuda.memory_reserved() >= 2 * SHARED["heap_bytes"]


@collective
def test_a_cpu_tensor_is_refused(rank):
    x, ids, _ = Job().inputs(rank)
    with new_buffer(rank) as buffer, pytest.raises(ValueError, match="is on cpu; move it to cuda"):
        buffer.dispatch(x.cpu(), ids)


@collective
def test_starts_from_an_nccl_group(rank):
    # NCCL takes only one rank on a GPU.
    members = list(range(min(torch.cuda.device_count(), dist.get_world_size())))
    group = dist.new_group(members, backend="nccl")
    if rank.index in members:
        x, ids, _ = Job(dtype=torch.float32).inputs(rank)
        with new_buffer(rank, group) as buffer:
            out = buffer.combine(*buffer.dispatch(x, ids))
        torch.testing.assert_close(out, x * (ids >= 0).sum(1, keepdim=True))
        dist.destroy_process_group(group)

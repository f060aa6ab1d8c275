"""Calls that start now and finish later, and recomputation, which uses the same autograd nodes."""

import functools
import time

import pytest
import torch
from torch.utils import checkpoint

import ferro_ep
from layer import SHARED, assert_close, dense_step, gemm_dtype, layer, leaves, new_buffer, step
from ranks import collective
from reference import Job, assert_same

MODES = pytest.mark.parametrize(
    "mode", [SHARED, {"mode": "latency"}], ids=["throughput", "latency"]
)


def overlapped(buffer, x, ids, weights, matrices, between=lambda tensor: tensor.sin()):
    """`layer`, with other work while each call is under way. That work adds zero."""
    pending = buffer.start_dispatch(x, ids, weights)
    other = between(x)
    rows, plan = pending.finish()
    rows = torch._grouped_mm(rows.tanh(), matrices, offs=plan.offsets)
    pending = buffer.start_combine(rows, plan)
    other = between(other)
    return pending.finish() + other * 0


def moved_bytes(buffer, function):
    before = buffer.counters().remote_bytes
    function()
    total = torch.tensor(buffer.counters().remote_bytes - before)
    torch.distributed.all_reduce(total)
    return int(total)


@MODES
@pytest.mark.parametrize("max_rows", [None, 256])
@collective
def test_started_calls_give_the_same_bits(rank, mode, max_rows):
    job = Job(dtype=gemm_dtype(rank))
    with new_buffer(rank, max_rows=max_rows, **mode) as buffer:
        wanted = step(functools.partial(layer, buffer), *leaves(job, rank))
        found = step(functools.partial(overlapped, buffer), *leaves(job, rank))
        # Its recomputation stops while combine is under way.
        recomputed = functools.partial(
            checkpoint.checkpoint, overlapped, buffer, use_reentrant=False
        )
        found += step(recomputed, *leaves(job, rank))
        with torch.inference_mode():
            assert_same(overlapped(buffer, *leaves(job, rank)), wanted[0])
        x, ids, weights, matrices = leaves(job, rank)
        frozen = overlapped(buffer, x, ids, weights.detach(), matrices)
        assert_same(torch.autograd.grad(frozen, x, frozen.detach())[0], wanted[1])
    for ours, theirs in zip(found, wanted * 2, strict=True):
        assert_same(ours, theirs)


@MODES
@collective
def test_two_calls_can_be_under_way(rank, mode):
    batches = [Job(seed=seed).inputs(rank) for seed in (1, 2)]
    with new_buffer(rank, max_rows=256, **mode) as buffer, torch.no_grad():
        started = [buffer.start_dispatch_fp8(x, ids.short()) for x, ids, _ in batches]
        results = [pending.finish() for pending in started]
        for (x, ids, _), pending, (*found, plan) in zip(batches, started, results, strict=True):
            assert pending.finish()[2] is plan
            for ours, theirs in zip(found, buffer.dispatch_fp8(x, ids), strict=False):
                assert_same(ours[: plan.offsets[-1]], theirs[: plan.offsets[-1]])
        with pytest.raises(ferro_ep.InvalidArgumentError, match="not this buffer's"):
            buffer.start_combine(batches[0][0], None)


@collective
def test_the_backward_pass_overlaps_what_the_forward_pass_did(rank):
    def between(tensor):
        result = tensor.sin()
        result.register_hook(lambda _: events.append("other"))
        return result

    def recording(name, function):
        return lambda *arguments: events.append(name) or function(*arguments)

    events, calls = [], ferro_ep._calls
    with new_buffer(rank, **SHARED) as buffer, pytest.MonkeyPatch.context() as patch:
        out = overlapped(buffer, *leaves(Job(dtype=gemm_dtype(rank)), rank), between)
        patch.setattr(calls, "combine", recording("start", calls.combine))
        patch.setattr(calls, "combine_backward", recording("start", calls.combine_backward))
        patch.setattr(ferro_ep.Pending, "finish", recording("finish", ferro_ep.Pending.finish))
        out.sum().backward()
    assert events == ["start", "other", "finish"] * 2


@collective
def test_started_calls_compile(rank):
    job = Job((9, 8, 7))
    torch.compiler.reset()
    with new_buffer(rank, timeout=150, **SHARED) as buffer:
        function = functools.partial(overlapped, buffer)
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        assert_close(step(compiled, *leaves(job, rank)), dense_step(job, rank))


@pytest.mark.parametrize("saved", [None, "aten", "ferro_ep"])
@collective
def test_a_recomputation_repeats_no_combine(rank, saved):
    def policy(_, operator, *arguments, **options):
        policies = checkpoint.CheckpointPolicy
        return policies.MUST_SAVE if operator.namespace == saved else policies.PREFER_RECOMPUTE

    def checked_step(function):
        assert_close(step(function, *leaves(job, rank)), dense_step(job, rank))

    job, options = Job(dtype=gemm_dtype(rank)), {"use_reentrant": False}
    if saved is not None:
        contexts = checkpoint.create_selective_checkpoint_contexts
        options["context_fn"] = functools.partial(contexts, policy)
    with new_buffer(rank, heap_bytes=0, mode="throughput") as buffer:
        plain = functools.partial(layer, buffer)
        recomputed = functools.partial(checkpoint.checkpoint, plain, **options)
        wanted = moved_bytes(buffer, lambda: checked_step(plain))
        dispatch = moved_bytes(buffer, lambda: buffer.dispatch(*job.inputs(rank)))
        found = moved_bytes(buffer, lambda: checked_step(recomputed))
    assert dispatch > 0
    assert found == wanted + (0 if saved == "ferro_ep" else dispatch)


@pytest.mark.gpu_only
@MODES
@collective
def test_a_started_call_leaves_the_stream_free(rank, mode):
    x, ids, _ = Job((9, 8, 7)).inputs(rank)
    with new_buffer(rank, max_rows=256, **mode) as buffer, torch.no_grad():
        wanted = buffer.combine(*buffer.start_dispatch(x, ids.short()).finish())
        torch.cuda.synchronize()
        time.sleep(0 if rank.index == 0 else 0.6)
        started = time.monotonic()
        pending = buffer.start_dispatch(x, ids.short())
        # These would take the memory of the converted ids, were it free.
        scribbles = [torch.full_like(ids, 99) for _ in range(4)]
        torch.cuda.current_stream().synchronize()
        assert time.monotonic() - started < 0.3
        rows, plan = pending.finish()
        assert buffer.is_shared(rows) == (mode == SHARED)
        assert_same(buffer.combine(rows, plan), wanted)
        del scribbles


@pytest.mark.gpu_only
@MODES
@pytest.mark.parametrize("has_gradients", [False, True])
@collective
def test_a_graph_replays_started_calls(rank, mode, has_gradients):
    def run():
        if has_gradients:
            return step(functools.partial(overlapped, buffer), *inputs)
        with torch.no_grad():
            return (overlapped(buffer, *inputs),)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with new_buffer(rank, max_rows=256, **mode) as buffer:
        with torch.cuda.stream(side):
            inputs = leaves(Job((20, 7, 33)), rank)
            run()
        with torch.cuda.graph(graph, stream=side):
            found = run()
        job = Job((20, 7, 33), 1)
        for held, new in zip(inputs[:3], job.inputs(rank), strict=True):
            held.detach().copy_(new)
        graph.replay()
        torch.cuda.synchronize()
    assert_close(found, dense_step(job, rank)[: len(found)])

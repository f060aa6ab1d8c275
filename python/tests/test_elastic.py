"""The drop-in for DeepEP V2."""

import ctypes
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist

import ferro_ep
from ferro_ep import deep_ep
from ranks import RANKS, collective
from reference import (
    EXPERTS,
    HIDDEN,
    LOCAL,
    MAX_TOKENS,
    TOPK,
    Job,
    assert_same,
    gather,
    ordered_sum,
    quantized,
    rows_like,
)

WAITS = pytest.mark.parametrize("waits", [True, False], ids=["sync", "no_sync"])


def new_buffer(**options):
    limits = {"num_max_tokens_per_rank": MAX_TOKENS, "hidden": HIDDEN, "num_gpu_timeout_secs": 30}
    return deep_ep.ElasticBuffer(dist.group.WORLD, **limits, **options)


def dispatch(buffer, x, ids, weights=None, **options):
    """Asynchronous, after an event, as Megatron calls it."""
    *outputs, event = buffer.dispatch(
        x,
        ids,
        weights,
        num_experts=EXPERTS,
        previous_event=buffer.capture(),
        async_with_compute_stream=True,
        allocate_on_comm_stream=True,
        **options,
    )
    event.current_stream_wait()
    return outputs


def assert_tables(handle, job, rank, alignment, waits):
    tokens, counts = job.compact(rank), [len(rows) for rows in job.by_expert(rank)]
    aligned = [count + -count % alignment for count in counts]
    ends = list(itertools.accumulate(aligned))
    if handle.do_expand:
        ends = [end - size + count for end, size, count in zip(ends, aligned, counts, strict=True)]
    up_to = [sum(source <= last for source, _ in tokens) for last in range(RANKS)]
    assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == up_to
    assert handle.psum_num_recv_tokens_per_expert.tolist() == ends
    assert handle.num_unaligned_recv_tokens_per_expert.tolist() == counts
    assert handle.num_recv_tokens_per_expert_list == (aligned if waits else [])
    assert handle.num_recv_tokens == (len(tokens) if waits else RANKS * MAX_TOKENS)
    metadata = handle.recv_src_metadata
    assert (metadata.dtype, metadata.shape) == (torch.int32, (handle.num_recv_tokens, TOPK + 2))
    assert metadata[: len(tokens), 0].tolist() == [s * MAX_TOKENS + t for s, t in tokens]
    if handle.do_expand:
        row_of = {place: row for row, place in enumerate(job.expanded(rank, alignment))}
        wanted = [[row_of.get((*token, slot), -1) for slot in range(TOPK)] for token in tokens]
        assert metadata[: len(tokens), 2:].tolist() == wanted


@WAITS
@collective
def test_compact_dispatch(rank, waits):
    job, buffer = Job(), new_buffer()
    x, ids, weights = job.inputs(rank)
    stats = torch.ones(LOCAL, dtype=torch.int32, device=rank.device)
    options = {"expert_alignment": 8, "cumulative_local_expert_recv_stats": stats}
    rows, row_ids, row_weights, handle = dispatch(
        buffer, x, ids, weights, do_cpu_sync=waits, **options
    )
    places = job.compact(rank.index)
    count = len(places)
    assert len(rows) == len(row_ids) == len(row_weights) == handle.num_recv_tokens
    assert_same(rows[:count], gather(job.x, places))
    assert_same(row_ids[:count], job.local_ids(rank.index))
    assert_same(row_weights[:count], gather(job.weights, places))
    assert stats.tolist() == [1 + len(arrivals) for arrivals in job.by_expert(rank.index)]
    assert_tables(handle, job, rank.index, 8, waits)
    assert_same(handle.topk_idx, ids)
    assert handle.topk_idx is not ids

    again, again_ids, no_weights, same, event = buffer.dispatch(x.float() * 2, handle=handle)
    assert_same(again[:count], rows[:count].float() * 2)
    assert_same(again_ids, row_ids)
    assert (no_weights, same, event.event) == (None, handle, None)
    buffer.destroy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
@WAITS
@collective
def test_compact_rows_bring_scales_and_all_weights(rank, waits, dtype):
    job, buffer = Job(), new_buffer()
    x, ids, weights = job.inputs(rank)
    all_scales = [(100 * theirs[:, :5].abs().float()).to(dtype) for theirs in job.x]
    scales, places = (
        rank.take(all_scales[rank.index])[0].t().contiguous().t(),
        job.compact(rank.index),
    )
    first = dispatch(buffer, (x, scales), ids, weights, do_cpu_sync=waits)
    cached = buffer.dispatch(
        (x, scales), None, weights * 2, handle=first[3], use_tma_aligned_col_major_sf=True
    )
    for factor, ((rows, row_scales), row_ids, row_weights, *_) in ((1, first), (2, cached)):
        assert_same(rows[: len(places)], gather(job.x, places))
        assert_same(row_scales[: len(places)], gather(all_scales, places))
        assert_same(row_ids[: len(places)], job.local_ids(rank.index))
        assert_same(row_weights[: len(places)], gather(job.weights, places) * factor)
        pitch = len(rows) + -len(rows) % (16 // scales.element_size())
        assert row_scales.stride() == ((5, 1) if factor == 1 else (1, pitch))
        assert row_weights.is_contiguous()
    buffer.destroy()


@WAITS
@collective
def test_expanded_dispatch_of_fp8(rank, waits):
    job, buffer = Job(), new_buffer()
    _, ids, weights = job.inputs(rank)
    values, scales = zip(*(quantized(x, power_of_two=False) for x in job.x), strict=True)
    x = tuple(rank.take(values[rank.index], scales[rank.index]))
    options = {
        "do_expand": True,
        "use_tma_aligned_col_major_sf": True,
        "do_zero_padding": not waits,
    }
    first = dispatch(buffer, x, ids, weights, expert_alignment=6, do_cpu_sync=waits, **options)
    handle = first[3]
    cached = buffer.dispatch(x, topk_weights=weights * 2, handle=handle, **options)[:4]
    places = job.expanded(rank.index, 6)
    count = len(places)
    wanted = torch.tensor([job.weights[at[0]][at[1:]] if at else 0 for at in places])
    for factor, ((rows, row_scales), row_ids, row_weights, _) in ((1, first), (2, cached)):
        assert len(rows) == len(row_weights) == handle.num_expanded_tokens
        assert len(rows) == (count if waits else 504)
        assert_same(
            rows[:count].view(torch.uint8), gather([v.view(torch.uint8) for v in values], places)
        )
        assert_same(row_scales[:count], gather(scales, places))
        assert row_scales.stride() == (1, len(rows) + -len(rows) % 4)
        assert_same(row_weights[:count], wanted * factor)
        assert row_ids is None
    assert_tables(handle, job, rank.index, 6, waits)

    compact = buffer.dispatch(job.inputs(rank)[0], handle=handle)[0]
    assert_same(compact[: len(job.compact(rank.index))], gather(job.x, job.compact(rank.index)))
    buffer.destroy()


@WAITS
@pytest.mark.parametrize("rule", ["compact", "presummed", "unsummed"])
@collective
def test_combine_sums_in_slot_order(rank, waits, rule):
    job, buffer = Job(dtype=torch.float32), new_buffer(allow_multiple_reduction=rule != "unsummed")
    x, ids, weights = job.inputs(rank)
    expand = rule != "compact"
    rows, _, row_weights, handle = dispatch(
        buffer, x, ids, weights, do_expand=expand, do_cpu_sync=waits
    )
    places = [job.expanded(r) if expand else job.compact(r) for r in range(RANKS)]
    results = [job.noise(len(theirs), HIDDEN) for theirs in places]
    biases = job.noise(2, MAX_TOKENS, HIDDEN)[:, : len(x)]
    rows[: len(results[rank.index])] = results[rank.index]
    out, out_weights, _ = buffer.combine(rows, handle, row_weights, tuple(rank.take(*biases)))

    def terms(token, owners):
        yield from biases[:, token]
        for slot, owner in enumerate(owners):
            if owner < 0 or (rule != "unsummed" and owner in owners[slot + 1 :]):
                continue
            slots = (
                [s for s in range(TOPK) if owners[s] == owner] if rule == "presummed" else [slot]
            )
            keys = [(rank.index, token, s) for s in slots] if expand else [(rank.index, token)]
            yield ordered_sum((results[owner][places[owner].index(key)] for key in keys), x)

    sums = [ordered_sum(terms(t, owners), x) for t, owners in enumerate((ids // LOCAL).tolist())]
    assert_same(out, rows_like(x, sums))
    assert_same(out_weights, weights * (ids >= 0))
    buffer.destroy()


@collective
def test_calls_may_outgrow_earlier_ones(rank):
    buffer, kept = new_buffer(), []
    for tokens, width in (((2, 2, 2), 1), ((40, 40, 40), 1), ((3, 0, 1), 1), ((9, 9, 30), 4)):
        job = Job(tokens, dtype=torch.float32)
        x, ids, _ = job.inputs(rank)
        rows, _, _, handle = dispatch(buffer, x.repeat(1, width), ids)
        assert_same(rows, gather(job.x, job.compact(rank.index)).repeat(1, width))
        kept.append((x.repeat(1, width), ids, rows, handle))
    # A handle also outlives its buffer, as frameworks need when they replace one.
    alive, buffer = weakref.ref(buffer), new_buffer()
    assert alive() is None
    for x, ids, rows, handle in kept:
        copies = sum((ids // LOCAL == owner).any(1, keepdim=True) for owner in range(RANKS))
        torch.testing.assert_close(buffer.combine(rows, handle)[0], x * copies)
    dist.barrier()


@collective
def test_bad_calls_send_nothing(rank):
    job, buffer = Job(), new_buffer()
    x, ids, weights = job.inputs(rank)
    rows, _, row_weights, handle = dispatch(buffer, x, ids, weights)
    for message, call in [
        ("num_experts", lambda: buffer.dispatch(x, ids, num_experts=EXPERTS + 1)),
        ("37 tokens", lambda: dispatch(buffer, x, ids, num_max_tokens_per_rank=8)),
        ("float64", lambda: dispatch(buffer, x.double(), ids)),
        ("scales", lambda: dispatch(buffer, (x, weights[1:]), ids)),
        ("topk_weights", lambda: dispatch(buffer, x, ids, weights.int())),
        ("fixes the routing", lambda: buffer.dispatch(x, ids, handle=handle)),
        ("shape", lambda: buffer.dispatch(x[1:], handle=handle)),
        ("shape", lambda: buffer.combine(rows[1:], handle)),
        ("topk_weights", lambda: buffer.combine(rows, handle, row_weights[1:])),
        ("bias", lambda: buffer.combine(rows, handle, bias=x[1:])),
        ("handle", lambda: buffer.combine(rows, None)),
    ][: None if rank.index == 0 else 0]:
        with pytest.raises(ferro_ep.InvalidArgumentError, match=message):
            call()
    with pytest.raises(NotImplementedError, match="num_cpu_bytes"):
        new_buffer(num_cpu_bytes=1 << 21)
    buffer.barrier()
    assert_same(dispatch(buffer, x, ids)[0], rows)
    buffer.destroy()
    with pytest.raises(ferro_ep.InvalidArgumentError, match="destroyed"):
        dispatch(buffer, x, ids)


@pytest.mark.gpu_only
@pytest.mark.parametrize("expand", [False, True])
@collective
def test_a_graph_replays_a_step_without_sync(rank, expand):
    buffer, graph = new_buffer(), torch.cuda.CUDAGraph()
    x, ids, weights = Job().inputs(rank)

    def round_trip():
        rows, _, _, handle = dispatch(buffer, x, ids, weights, do_expand=expand, do_cpu_sync=False)
        return buffer.combine(rows, handle)[0], handle.psum_num_recv_tokens_per_scaleup_rank

    round_trip()
    with torch.cuda.graph(graph):
        found = round_trip()
    job = Job(seed=1)
    for held, new in zip((x, ids, weights), job.inputs(rank), strict=True):
        held.copy_(new)
    graph.replay()
    assert found[1][-1] == len(job.compact(rank.index))
    assert_same(found[0], round_trip()[0])
    buffer.destroy()


@pytest.mark.gpu_only
@pytest.mark.parametrize("expand", [False, True])
@collective
def test_a_decode_layer_takes_one_launch_beside_its_two(rank, expand):
    # vLLM sizes its buffer for prefill, and gives each call a limit.
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, None, 0, 2048, HIDDEN, TOPK)
    x, ids, weights = Job().inputs(rank)
    options = {"num_max_tokens_per_rank": MAX_TOKENS, "do_expand": expand, "do_cpu_sync": False}
    table = "psum_num_recv_tokens_per_" + ("expert" if expand else "scaleup_rank")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        rows, _, _, handle, _ = buffer.dispatch(x, ids, weights, None, EXPERTS, **options)
        getattr(handle, table)
        buffer.combine(rows, handle)
    nodes, raw = ctypes.c_size_t(), ctypes.c_void_p(graph.raw_cuda_graph())
    assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(raw, None, ctypes.byref(nodes)) == 0
    assert nodes.value == 3
    buffer.destroy()


@pytest.mark.parametrize("given_to", ["the buffer", "the call"])
@collective
def test_token_limits_may_differ_between_ranks(rank, given_to):
    # They lie on both sides of the limit of the low-latency protocol, and size different heaps.
    limit, job = (200, 300, 3000)[rank.index], Job((200, 300, 0), dtype=torch.float32)
    in_buffer, in_call = (limit, None) if given_to == "the buffer" else (512, min(limit, 512))
    buffer = deep_ep.ElasticBuffer(
        dist.group.WORLD, None, 0, in_buffer, 4 * HIDDEN, num_gpu_timeout_secs=30
    )
    x, ids, _ = job.inputs(rank)
    rows, _, _, handle = dispatch(
        buffer, x, ids, num_max_tokens_per_rank=in_call, do_expand=True, do_cpu_sync=False
    )
    wanted = gather(job.x, job.expanded(rank.index))
    assert_same(rows[: len(wanted)], wanted)
    torch.testing.assert_close(buffer.combine(rows, handle)[0], x * (ids >= 0).sum(1, True))
    buffer.destroy()

"""The drop-in for DeepEP V1's normal mode."""

import pytest
import torch
import torch.distributed as dist

import ferro_ep
from ferro_ep import deep_ep
from ranks import RANKS, collective
from reference import EXPERTS, HIDDEN, LOCAL, TOPK, Job, assert_same, gather, ordered_sum, rows_like


def new_buffer():
    config = deep_ep.Buffer.get_dispatch_config(RANKS)
    return deep_ep.Buffer(dist.group.WORLD, config.get_nvl_buffer_size_hint(2 * HIDDEN, RANKS))


def layout_of(buffer, ids):
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    return {
        "num_tokens_per_rank": per_rank,
        "num_tokens_per_expert": per_expert,
        "is_token_in_rank": in_rank,
    }


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@collective
def test_the_layout_counts_tokens_and_slots(rank, dtype):
    ids = Job((1000, 0, 129)).inputs(rank)[1].to(dtype)
    ids[:1, :2], ids[2:3, :2] = 3, EXPERTS
    per_rank, per_node, per_expert, in_rank, event = new_buffer().get_dispatch_layout(
        ids, EXPERTS, deep_ep.Buffer.capture(), async_finish=True
    )
    event.current_stream_wait()
    wanted = torch.stack([(ids // LOCAL == owner).any(1) for owner in range(RANKS)], 1)
    assert_same(in_rank, wanted)
    assert_same(per_rank, wanted.sum(0).int())
    assert_same(per_expert, torch.stack([(ids == e).sum() for e in range(EXPERTS)]).int())
    assert per_node is None


@pytest.mark.parametrize("worst", [0, 100])
@pytest.mark.parametrize("asynchronous", [False, True])
@collective
def test_dispatch_zeroes_the_weights_of_other_ranks(rank, worst, asynchronous):
    job, buffer = Job(), new_buffer()
    x, ids, weights = job.inputs(rank)
    rows, row_ids, row_weights, counts, handle, event = buffer.dispatch(
        x,
        topk_idx=ids,
        topk_weights=weights,
        expert_alignment=4,
        num_worst_tokens=worst,
        config=deep_ep.Config(4),
        async_finish=asynchronous,
        **layout_of(buffer, ids),
    )
    assert (event.event is not None) == asynchronous
    event.current_stream_wait()
    places, local_ids = job.compact(rank.index), job.local_ids(rank.index)
    count = len(places)
    assert len(rows) == len(row_ids) == len(row_weights) == (worst or count)
    assert_same(rows[:count], gather(job.x, places))
    assert_same(row_ids[:count], local_ids)
    assert (row_ids[count:] == -1).all()
    assert_same(row_weights[:count], gather(job.weights, places) * (local_ids >= 0))
    aligned = [len(slots) + -len(slots) % 4 for slots in job.by_expert(rank.index)]
    assert counts == ([] if worst else aligned)
    up_to = [sum(source <= last for source, _ in places) for last in range(RANKS)]
    assert handle[0][:, rank.index].tolist() == up_to
    assert handle[3][:count].tolist() == [token for _, token in places]
    buffer.destroy()


@collective
def test_dispatch_without_ids_then_along_its_handle_with_strided_scales(rank):
    job, buffer = Job(), new_buffer()
    x, ids, _ = job.inputs(rank)
    rows, row_ids, row_weights, counts, handle, _ = buffer.dispatch(x, **layout_of(buffer, ids))
    places = job.compact(rank.index)
    assert_same(rows, gather(job.x, places))
    assert (row_ids, row_weights) == (None, None)
    assert counts == [len(slots) for slots in job.by_expert(rank.index)]

    scales = job.weights[rank.index].to(rank.device).t().contiguous().t()
    (values, row_scales), *rest, _ = buffer.dispatch((x.to(torch.float8_e4m3fn), scales), handle)
    assert_same(values, rows.to(torch.float8_e4m3fn))
    assert_same(row_scales, gather(job.weights, places))
    assert row_scales.is_contiguous()
    assert rest == [None] * 4
    buffer.destroy()


@collective
def test_combine_sums_rows_and_weights_in_rank_order(rank):
    job, buffer = Job(dtype=torch.float32), new_buffer()
    x, ids, weights = job.inputs(rank)
    handle = buffer.dispatch(x, topk_idx=ids, topk_weights=weights, **layout_of(buffer, ids))[4]
    places = [job.compact(owner) for owner in range(RANKS)]
    results, values = ([job.noise(len(at), width) for at in places] for width in (HIDDEN, TOPK))
    rows, row_weights = rank.take(results[rank.index], values[rank.index])
    out, out_weights, _ = buffer.combine(rows, handle, row_weights, bias=x)

    def terms(tensors, token):
        key = (rank.index, token)
        return [rows[at.index(key)] for rows, at in zip(tensors, places, strict=True) if key in at]

    sums = [ordered_sum([bias, *terms(results, t)], x) for t, bias in enumerate(x.cpu())]
    assert_same(out, rows_like(x, sums))
    sums = [ordered_sum(terms(values, token), weights) for token in range(len(x))]
    assert_same(out_weights, rows_like(weights, sums))
    buffer.destroy()


@collective
def test_a_bad_id_is_named_and_strands_nobody(rank):
    job, buffer = Job(), new_buffer()
    x, ids, _ = job.inputs(rank)
    if rank.index == 0:
        bad = ids.clone()
        bad[1, 0] = 1 << 40
        with pytest.raises(ferro_ep.ExpertIdError, match="token 1, slot 0"):
            buffer.dispatch(x, topk_idx=bad, **layout_of(buffer, bad))
    else:
        buffer.dispatch(x, topk_idx=ids, **layout_of(buffer, ids))
    rows = buffer.dispatch(x, topk_idx=ids, **layout_of(buffer, ids))[0]
    assert_same(rows, gather(job.x, job.compact(rank.index)))
    buffer.destroy()


@collective
def test_a_layout_that_contradicts_the_ids_is_not_ignored(rank):
    buffer, (x, ids, _) = new_buffer(), Job((4, 4, 4)).inputs(rank)
    layout = layout_of(buffer, ids)
    layout["is_token_in_rank"] = ~layout["is_token_in_rank"]
    with pytest.raises(NotImplementedError, match="disagrees with topk_idx"):
        buffer.dispatch(x, topk_idx=ids, **layout)


@pytest.mark.gpu_only
@collective
def test_an_asynchronous_call_waits_for_its_event_and_keeps_its_input(rank):
    job, buffer = Job(), new_buffer()
    x, ids, _ = job.inputs(rank)
    handle = buffer.dispatch(x, topk_idx=ids, **layout_of(buffer, ids))[4]
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        late.copy_(x)
        ready = buffer.capture()
    rows, *_, event = buffer.dispatch(late, handle, previous_event=ready, async_finish=True)
    assert torch.cuda.current_stream().query()
    address = late.data_ptr()
    del late
    assert not len(x) or torch.empty_like(x).data_ptr() != address
    event.current_stream_wait()
    assert_same(rows, gather(job.x, job.compact(rank.index)))
    buffer.destroy()

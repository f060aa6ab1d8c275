"""What the experts get beside their rows: weights, ids and scales. Compact and dropped rows."""

import functools

import pytest
import torch

import ferro_ep
from layer import SHARED, assert_close, dense_step, gemm_dtype, leaves, new_buffer, step
from ranks import RANKS, collective
from reference import HIDDEN, LOCAL, TOPK, Job, assert_same, gather, quantized

MODES = pytest.mark.parametrize(
    "mode", [SHARED, {"mode": "latency"}], ids=["throughput", "latency"]
)


def weighting_experts(buffer, x, ids, weights, matrices):
    rows, plan = buffer.dispatch(x, ids, weights)
    rows = (rows.tanh() * plan.row_weights()).to(x.dtype)
    return buffer.combine(torch._grouped_mm(rows, matrices, plan.offsets), plan, weighted=False)


def compact_experts(buffer, x, ids, weights, matrices):
    rows, plan = buffer.dispatch(x, ids, weights)
    every = torch.einsum("rh,ehg->reg", rows.tanh(), matrices)
    is_named = plan.row_experts()[..., None] == torch.arange(LOCAL, device=x.device)
    factors = (plan.row_weights()[..., None] * is_named).sum(1)
    return buffer.combine((every * factors[..., None]).sum(1), plan, weighted=False)


def saved_shapes(function):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: shapes.append(tensor.shape) or tensor, lambda tensor: tensor
    ):
        return function(), shapes


@MODES
@pytest.mark.parametrize("max_rows", [None, 256])
@collective
def test_each_row_has_its_weight_and_expert(rank, mode, max_rows):
    job = Job(dtype=gemm_dtype(rank))
    with new_buffer(rank, expert_alignment=8, max_rows=max_rows, **mode) as buffer:
        rows, plan = buffer.dispatch(*job.inputs(rank))
        found = step(functools.partial(weighting_experts, buffer), *leaves(job, rank))
    assert_close(found, dense_step(job, rank))
    places = job.expanded(rank.index, 8)
    weights = [0 if at is None else job.weights[at[0]][at[1:]] for at in places]
    assert plan.row_weights().shape == (len(rows), 1)
    assert_same(plan.row_weights()[: len(places), 0], torch.tensor(weights))
    padded = [len(slots) + -len(slots) % 8 for slots in job.by_expert(rank.index)]
    experts = [expert for expert, count in enumerate(padded) for _ in range(count)]
    assert plan.row_experts()[:, 0].tolist() == experts + [-1] * (len(rows) - len(places))


@collective
def test_weights_at_the_experts_compile(rank):
    job = Job((9, 8, 7))
    torch.compiler.reset()
    with new_buffer(rank, max_rows=128, timeout=150, **SHARED) as buffer:
        function = functools.partial(weighting_experts, buffer)
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        assert_close(step(compiled, *leaves(job, rank)), dense_step(job, rank))


@collective
def test_combine_saves_its_rows_only_for_the_weights_gradient(rank):
    x, ids, weights = Job((9, 8, 7)).inputs(rank)
    gradients = []
    with new_buffer(rank, expert_alignment=8, **SHARED) as buffer:
        for is_frozen in (False, True):
            rows, plan = buffer.dispatch(x, ids, weights.requires_grad_(not is_frozen))
            out, shapes = saved_shapes(
                functools.partial(buffer.combine, rows.requires_grad_(), plan)
            )
            assert (rows.shape in shapes) != is_frozen
            gradients += torch.autograd.grad(out, rows, x)
        gradients += torch.autograd.grad(buffer.combine(rows, plan), rows, x)
    assert_same(gradients[1], gradients[0])
    assert_same(gradients[2], gradients[0])


@collective
def test_compact_rows_and_their_gradients(rank):
    job = Job(dtype=torch.float32)
    with new_buffer(rank, layout="compact", **SHARED) as buffer:
        rows, plan = buffer.dispatch(*job.inputs(rank))
        with pytest.raises(ferro_ep.InvalidArgumentError, match="weighted=False"):
            buffer.combine(rows, plan)
        found = step(functools.partial(compact_experts, buffer), *leaves(job, rank))
    assert_close(found, dense_step(job, rank))
    assert_same(rows, gather(job.x, job.compact(rank.index)))
    assert_same(plan.row_experts(), job.local_ids(rank.index).int())
    with pytest.raises(ferro_ep.InvalidArgumentError, match="expert_major or compact"):
        new_buffer(rank, layout="flat")


@MODES
@collective
def test_mxfp8_rows_and_scales_arrive_bit_for_bit(rank, mode):
    job = Job()
    values = [x.to(torch.float8_e4m3fn) for x in job.x]
    scales = [x[:, ::32].abs().to(torch.float8_e8m0fnu) for x in job.x]
    x, own_scales = rank.take(values[rank.index], scales[rank.index])
    ids, places = job.inputs(rank)[1], job.expanded(rank.index)
    torch.compiler.reset()
    with new_buffer(rank, timeout=150, **mode) as buffer:
        compiled = torch.compile(buffer.dispatch_fp8, fullgraph=True, backend="aot_eager")
        results = [
            function(x, ids, scales=own_scales, exact=exact)
            for function, exact in ((buffer.dispatch_fp8, True), (compiled, True))
        ]
    assert len(results[0][0]) == len(places) < len(results[1][0])
    for *found, _ in results:
        for arrived, sent in zip(found, (values, scales), strict=True):
            wanted = gather([part.view(torch.uint8) for part in sent], places).view(sent[0].dtype)
            assert_same(arrived[: len(places)], wanted)


@pytest.mark.parametrize("is_compiled", [False, True])
@collective
def test_the_gradient_of_quantized_rows_reaches_x(rank, is_compiled):
    def dequantized(values, scales):
        return (values.float().unflatten(1, (-1, 128)) * scales[..., None]).flatten(1)

    def function(x, ids, weights):
        values, scales, plan = buffer.dispatch_fp8(x.detach(), ids, weights, exact=True)
        return buffer.combine((dequantized(values, scales) + plan.placeholder(x)).square(), plan)

    job = Job((9, 8, 7), dtype=torch.float32)
    x, ids, weights = job.inputs(rank)
    if is_compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    with new_buffer(rank, timeout=150, **SHARED) as buffer:
        function(x.requires_grad_(), ids, weights).sum().backward()
        with pytest.raises(ferro_ep.InvalidArgumentError, match="placeholder"):
            buffer.dispatch_fp8(x, ids)
        with pytest.raises(ferro_ep.InvalidArgumentError, match="x has shape"):
            buffer.dispatch(x, ids)[1].placeholder(x[1:])
    rounded = dequantized(*quantized(job.x[rank.index], False)).to(rank.device)
    torch.testing.assert_close(x.grad, 2 * rounded * (weights * (ids >= 0)).sum(1, keepdim=True))


@MODES
@pytest.mark.parametrize(("layout", "alignment"), [("expert_major", 8), ("compact", 1)])
@collective
def test_rows_past_max_rows_are_dropped(rank, mode, layout, alignment):
    job, limits = Job(), (45, 300, 20)
    x, ids, _ = job.inputs(rank)
    for owner, limit in enumerate(limits):
        if layout == "compact":
            for source, token in job.compact(owner)[limit:]:
                slots = job.ids[source][token]
                slots[slots // LOCAL == owner] = -1
        else:
            for at in filter(None, job.expanded(owner, alignment)[limit - limit % alignment :]):
                job.ids[at[0]][at[1:]] = -1
    options = {"layout": layout, "expert_alignment": alignment, "max_rows": limits[rank.index]}
    with new_buffer(rank, **options, **mode) as buffer:
        kept = buffer.drop_overflow(ids.short())
        plan = buffer.dispatch(x, kept)[1]
        counted = buffer.counters().rows_by_expert
        buffer.synchronize()
    assert_same(kept, job.ids[rank.index])
    assert rank.index == 1 or not torch.equal(kept, ids)
    assert counted == plan.counts.tolist() == list(map(len, job.by_expert(rank.index)))


@collective
def test_a_buffer_for_prefill_decodes_within_a_limit(rank):
    job = Job((4, 0, 3), dtype=gemm_dtype(rank))
    with new_buffer(rank, max_tokens=1024, timeout=8) as buffer:
        small = buffer.limited(4)
        assert len(small.dispatch(*job.inputs(rank))[0]) == RANKS * 4 * TOPK
        for _ in range(2):
            for view in (small, buffer):
                found = step(functools.partial(weighting_experts, view), *leaves(job, rank))
                assert_close(found, dense_step(job, rank))
        for refused in (
            lambda: buffer.limited(1025),
            lambda: small.dispatch(*Job((5, 5, 5)).inputs(rank)),
        ):
            with pytest.raises(ferro_ep.InvalidArgumentError, match="token"):
                refused()
        # Only the choice of protocol tells these two calls apart.
        odd = small if rank.index else buffer.limited(1024)
        with pytest.raises((ferro_ep.MismatchError, ferro_ep.RankTimeoutError)):
            _ = odd.dispatch(*job.inputs(rank)), buffer.synchronize()
        buffer.regroup(None)


@collective
def test_dropping_needs_max_rows(rank):
    with new_buffer(rank) as buffer, pytest.raises(ferro_ep.InvalidArgumentError, match="max_rows"):
        buffer.drop_overflow(Job().inputs(rank)[1])


@pytest.mark.parametrize("is_missed", [False, True])
@collective
def test_a_masked_rank_is_left_out_until_the_ranks_regroup(rank, is_missed):
    x = torch.ones(4, HIDDEN, dtype=torch.bfloat16, device=rank.device)
    ids = (torch.arange(TOPK, device=rank.device) % RANKS * LOCAL).repeat(4, 1)
    options = {"mask_missing": True, "timeout": 1} if is_missed else {}
    with new_buffer(rank, mode="latency", max_rows=64, **options) as buffer:
        if rank.index != 2:
            if not is_missed:
                buffer.mask(2)
            assert_same(buffer.combine(*buffer.dispatch(x, ids)), x * (TOPK - 1))
            assert buffer.masked_ranks() == [2]
        torch.distributed.barrier()
        buffer.regroup(None)
        assert buffer.masked_ranks() == []
        assert_same(buffer.combine(*buffer.dispatch(x, ids)), x * TOPK)

"""Replicas of experts. The conformance suite holds the plans themselves to the oracle."""

import functools

import pytest
import torch

import ferro_ep
from layer import assert_close, dense_step, layer, leaves, new_buffer, step
from ranks import RANKS, collective
from reference import EXPERTS, LOCAL, MAX_TOKENS, TOPK, Job, assert_same

MAPPING = [[5, -1], [0, 11], [0, 5]]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def skewed_job(seed=0):
    """Only the first rank's experts and one more are named."""
    job = Job(seed=seed)
    job.ids = [torch.where(ids < 0, ids, (ids + seed) % (LOCAL + 1)) for ids in job.ids]
    return job


def with_spares(rank, spares, **options):
    return new_buffer(rank, experts=EXPERTS + RANKS * spares, expert_alignment=8, **options)


def balanced_layer(buffer, balancer, x, ids, weights, matrices):
    physical, mapping = balancer.plan(ids)
    return layer(buffer, x, physical, weights, balancer.replicate(matrices, mapping))


@pytest.mark.parametrize(("exact", "compiles"), [(True, False), (False, True)])
@collective
def test_a_layer_with_replicas_matches_one_process_and_repeats_its_bits(rank, exact, compiles):
    job, spares = skewed_job(), LOCAL if exact else 2
    max_rows = MAX_TOKENS * TOPK + 7 * (LOCAL + spares)
    with with_spares(rank, spares, max_rows=max_rows, timeout=150) as buffer:
        balancer = ferro_ep.Balancer(buffer, experts=EXPERTS, exact=exact)
        assert balancer.spares == spares
        function = functools.partial(balanced_layer, buffer, balancer)
        function = compiled(function) if compiles else function
        found = step(function, *leaves(job, rank))
        rows = sum(buffer.counters().rows_by_expert)
        for ours, again in zip(found, step(function, *leaves(job, rank)), strict=True):
            assert torch.equal(ours, again)
    assert_close(found, dense_step(job, rank))
    mean = len(list(job.slots())) / RANKS
    assert rows < (mean + 1 if exact else 1.2 * mean)


@collective
def test_a_placement_gives_each_slot_a_copy_of_its_expert(rank):
    placement = torch.tensor([*range(EXPERTS), 0, 0, -1], dtype=torch.int32, device=rank.device)
    ids = skewed_job().inputs(rank)[1]
    with with_spares(rank, 1) as buffer:
        balancer = ferro_ep.Balancer(buffer, experts=EXPERTS)
        physical = balancer.place(ids, placement)
        assert torch.equal(placement[physical].long(), ids)
        assert (physical >= EXPERTS).any() or rank.index != 2
        placement[-1] = rank.index
        with pytest.raises(ferro_ep.MismatchError, match="placement"):
            balancer.place(ids, placement), buffer.synchronize()
        buffer.regroup(None)


@pytest.mark.parametrize("compiles", [False, True])
@collective
def test_transfers_work_in_place_on_slices_of_any_type(rank, compiles):
    def transfer(weights, gradients):
        balancer.copy_weights([w[:LOCAL] for w in weights], [w[LOCAL:] for w in weights], mapping)
        balancer.sum_gradients(gradients[:LOCAL], gradients[LOCAL:], mapping)

    def of_experts(ids, dtype, *shape):
        values = torch.tensor(ids).view(-1, *[1] * len(shape)).expand(-1, *shape)
        return values.to(rank.device, dtype).contiguous()

    own, held = list(range(rank.index * LOCAL, (rank.index + 1) * LOCAL)), MAPPING[rank.index]
    kinds = [(torch.float64, 3, 5), (torch.int8,), (torch.bfloat16, 24)]
    weights = [of_experts([*own, -1, -1], *kind) for kind in kinds]
    # In bfloat16, 256 + 1 + 1 stays 256.
    gradients = of_experts([256] * LOCAL + [1, 1], torch.bfloat16, 7)
    mapping = torch.tensor(MAPPING, dtype=torch.int32, device=rank.device)
    with with_spares(rank, 2, timeout=150) as buffer:
        balancer = ferro_ep.Balancer(buffer, experts=EXPERTS)
        (compiled(transfer) if compiles else transfer)(weights, gradients)
    for found, kind in zip(weights, kinds, strict=True):
        assert torch.equal(found, of_experts(own + held, *kind))
    sums = [258 if expert in (0, 5) else 256 for expert in own]
    assert_same(gradients, of_experts([*sums, 1, 1], torch.bfloat16, 7).cpu())


@collective
def test_bad_arguments_are_refused_before_anything_is_sent(rank):
    def refused(message):
        return pytest.raises(ferro_ep.InvalidArgumentError, match=message)

    own, spares = (torch.ones(count, 4, device=rank.device) for count in (LOCAL, 2))
    mapping = torch.tensor(MAPPING, dtype=torch.int32, device=rank.device)
    ids = Job().inputs(rank)[1]
    with with_spares(rank, 2) as buffer:
        balancer = ferro_ep.Balancer(buffer, experts=EXPERTS)
        if rank.index == 0:
            with refused("the buffer has 18 experts"):
                ferro_ep.Balancer(buffer, experts=21)
            with refused("4 spares a rank, not 2"):
                ferro_ep.Balancer(buffer, experts=EXPERTS, exact=True)
            with refused("the placement has shape"):
                balancer.place(ids, mapping)
            with refused("the mapping has type"):
                balancer.replicate(own, mapping.long())
            with refused("pass as many"):
                balancer.copy_weights([own, own], [spares], mapping)
            with refused("make them contiguous"):
                balancer.copy_weights([own, own], [spares, spares.t().contiguous().t()], mapping)
            with refused("the gradients has type"):
                balancer.sum_gradients([own, own.double()], [spares, spares.double()], mapping)
        assert balancer.replicate(own, mapping)[LOCAL].eq(1).all()


@pytest.mark.gpu_only
@collective
def test_a_graph_replays_a_layer_with_new_replicas(rank):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with with_spares(rank, 2) as buffer:
        balancer = ferro_ep.Balancer(buffer, experts=EXPERTS)
        function = functools.partial(balanced_layer, buffer, balancer)
        with torch.cuda.stream(side):
            inputs = leaves(Job(), rank)
            step(function, *inputs)
        with torch.cuda.graph(graph, stream=side):
            found = step(function, *inputs)
        for seed in (1, 2):
            job = skewed_job(seed)
            for held, new in zip(inputs[:3], job.inputs(rank), strict=True):
                held.detach().copy_(new)
            graph.replay()
            assert_close(found, dense_step(job, rank))

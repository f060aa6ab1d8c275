"""`ferro_ep.nn` under PyTorch's own wrappers, against the same model in one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.functional import grouped_mm, silu
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

import ferro_ep
from ferro_ep._swiglu import swiglu, weighted_swiglu
from ferro_ep.nn import ExpertParallel
from ranks import Ranks, collective, topology
from reference import assert_same

RANKS, TOKENS, HIDDEN, WIDTH, EXPERTS, TOPK = 4, 24, 32, 16, 8, 2
LIMITS = {"max_tokens": TOKENS, "hidden": HIDDEN, "topk": TOPK, "experts": EXPERTS}
REPLICAS = pytest.mark.parametrize("replicas", [0, 1, "exact"])


@pytest.fixture(scope="module")
def ranks_by_device():
    """Four ranks, so that a mesh can have two dimensions."""
    all_ranks = {device: Ranks(device, RANKS) for device in ("cpu", "cuda")}
    yield all_ranks
    for ranks in all_ranks.values():
        ranks.stop()


def dense(x, topk_idx, topk_weights, up, down):
    gate, value = (x @ up.mT).chunk(2, -1)
    chosen = ((silu(gate) * value) @ down.mT)[topk_idx, torch.arange(len(x))[:, None]]
    return (chosen * topk_weights[..., None]).sum(1)


class Experts(nn.Module):
    def __init__(self, parallel, **options):
        super().__init__()
        shard = nn.Parameter if parallel is None else parallel.shard
        self.parallel, self.options = parallel or dense, options
        self.up = shard(torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) / HIDDEN**0.5)
        self.down = shard(torch.randn(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5)

    def forward(self, x, topk_idx, topk_weights):
        return self.parallel(x, topk_idx, topk_weights, self.up, self.down, **self.options)


class Layer(nn.Module):
    def __init__(self, parallel, **options):
        super().__init__()
        self.router, self.experts = nn.Linear(HIDDEN, EXPERTS), Experts(parallel, **options)

    def forward(self, x, topk_idx):
        weights = self.router(x).softmax(1).gather(1, topk_idx)
        return x + self.experts(x, topk_idx, weights)


class Model(nn.Module):
    """It is given its routing, so that rounding cannot change that."""

    def __init__(self, parallel=None, run=lambda layer, *inputs: layer(*inputs), **options):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.first = run, nn.Linear(HIDDEN, HIDDEN)
        self.layers = nn.ModuleList(Layer(parallel, **options) for _ in range(2))

    def forward(self, x, routings):
        x = self.first(x)
        for index, layer in enumerate(self.layers):
            x = self.run(layer, x, routings[index])
        return x.float().square().mean()


def batch(rank, seed=0):
    """The layers have different hot experts. In the first, the last quarter get no row."""
    generator = torch.Generator().manual_seed(100 * seed + rank)
    odds = torch.tensor([[9.0, 4, 1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 9, 0, 4]]).roll(seed, 1)
    routings = [row.repeat(TOKENS, 1).multinomial(TOPK, generator=generator) for row in odds]
    return torch.randn(TOKENS, HIDDEN, generator=generator), torch.stack(routings)


def whole_batch(seed=0):
    x, routings = zip(*(batch(rank, seed) for rank in range(RANKS)), strict=True)
    return torch.cat(x), torch.cat(routings, 1)


def whole(tensor):
    """A DTensor on the CPU, where gloo has every collective."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().cpu()
    mesh = tensor.device_mesh
    groups = [mesh.get_group(dim) for dim in range(mesh.ndim)]
    tensor, placements = tensor.to_local().detach().cpu(), tensor.placements
    # FSDP2 splits each rank's experts further, so its dimension is joined first.
    for group, placement in zip(groups, placements, strict=True):
        assert not placement.is_partial()
        if not placement.is_replicate():
            parts = [torch.empty_like(tensor) for _ in range(group.size())]
            dist.all_gather(parts, tensor.contiguous(), group)
            tensor = torch.cat(parts)
    return tensor


def mean_over_ranks(tensor):
    tensor = tensor.detach().cpu().clone()
    dist.all_reduce(tensor)
    return tensor / RANKS


def assert_near(found, wanted, limit=1e-5):
    assert found.shape == wanted.shape
    assert (found.float() - wanted).norm() <= limit * wanted.norm()


def assert_matches_one_process(model, loss, seed=0, *, is_wrapped=False, limit=1e-5):
    reference = Model()
    wanted = reference(*whole_batch(seed))
    wanted.backward()
    assert_near(mean_over_ranks(loss), wanted.detach(), limit)
    for name, parameter in model.named_parameters():
        is_reduced = is_wrapped or ".experts." in name
        found = (whole if is_reduced else mean_over_ranks)(parameter.grad)
        assert_near(found, reference.get_parameter(name).grad, limit)


def step(model, rank, seed=0):
    model.zero_grad()
    x, routings = rank.take(*batch(rank.index, seed))
    loss = model(x.to(next(model.parameters()).dtype), routings)
    loss.backward()
    return loss.detach()


def clip(*groups):
    norms = [nn.utils.get_total_norm([parameter.grad for parameter in group]) for group in groups]
    norm = torch.hypot(*(it.full_tensor() if isinstance(it, DTensor) else it for it in norms))
    for group in groups:
        nn.utils.clip_grads_with_norm_(group, 0.1, norm)
    return norm


def new_parallel(rank, mesh=None, **options):
    settings = {"mode": "throughput", "timeout": 150, "heap_bytes": 1 << 20, "sms": 8}
    return ExpertParallel(mesh, device=rank.device, **LIMITS | settings | options)


@functools.cache
def mesh_of(kind, expert_ranks):
    ranks = torch.arange(RANKS).view(-1, expert_ranks)
    return DeviceMesh(kind, ranks, mesh_dim_names=("copies", "experts"))


def world_mesh(rank):
    return DeviceMesh.from_group(dist.group.WORLD, rank.device.type)


@pytest.mark.parametrize("mode", ["throughput", "latency"])
@REPLICAS
@collective
def test_it_matches_one_process_and_repeats_its_bits(rank, replicas, mode):
    runs = []
    for _ in range(2):
        with new_parallel(rank, replicas=replicas, mode=mode) as parallel:
            model = copy.deepcopy(Model(parallel).to(rank.device))
            loss = step(model, rank)
            runs.append([loss, *(whole(parameter.grad) for parameter in model.parameters())])
    assert_matches_one_process(model, loss)
    for first, second in zip(*runs, strict=True):
        assert_same(first, second)


@collective
def test_replicas_level_the_rows(rank):
    def recording(rows, row_weights, plan):
        seen.append((len(rows), int(plan.offsets[-1])))
        return rows

    x, routings = rank.take(*batch(rank.index))
    seen, everyone = [], [None] * RANKS
    for replicas in (0, 1, "exact"):
        with new_parallel(rank, replicas=replicas) as parallel:
            parallel(x, routings[0], routings[0].float(), function=recording)
    dist.all_gather_object(everyone, seen)
    plain, near, exact = zip(*everyone, strict=True)
    assert max(plain)[1] > 2 * TOKENS * TOPK > 1.5 * max(near)[1]
    assert exact == ((TOKENS * TOPK, TOKENS * TOPK),) * RANKS


@collective
def test_a_function_gets_replicas_that_have_no_memory_between_the_passes(rank):
    def function(rows, row_weights, plan, up, down):
        storages.extend(weight.untyped_storage() for weight in (up, down))
        gate, value = grouped_mm(rows, up.mT, offs=plan.offsets).chunk(2, 1)
        return grouped_mm(silu(gate) * value, down.mT, offs=plan.offsets) * row_weights

    storages = []
    with new_parallel(rank, replicas=2, expert_alignment=4) as parallel:
        model = Model(parallel, function=function).to(rank.device)
        loss = model(*rank.take(*batch(rank.index)))
        assert [storage.nbytes() for storage in storages] == [0] * 4
        loss.backward(retain_graph=True)
        model.zero_grad()
        loss.backward()
    assert_matches_one_process(model, loss)


@collective
def test_replicas_stay_within_their_domains(rank):
    with topology("vnode:2"), new_parallel(rank, replicas="exact") as parallel:
        model = Model(parallel).to(rank.device)
        loss = step(model, rank)
    assert_matches_one_process(model, loss)


@collective
def test_frozen_plain_weights_under_autocast(rank):
    reference, (x, (ids, _)) = Model().layers[0].experts, batch(rank.index)
    weights = torch.full(ids.shape, 0.5)
    wanted = reference(x.requires_grad_(), ids, weights)
    inputs = rank.take(x, ids, weights)
    own = rank.take(
        *(weight.detach().chunk(RANKS)[rank.index] for weight in reference.parameters())
    )
    with new_parallel(rank, replicas=1) as parallel:
        with torch.autocast(rank.device.type, torch.bfloat16):
            found = parallel(*inputs, *own)
        gradients = [torch.autograd.grad(out.sum(), x)[0] for out in (found, wanted)]
    assert found.dtype == torch.bfloat16
    assert_near(found.detach().cpu(), wanted.detach(), 0.02)
    assert_near(*gradients, 0.02)


@REPLICAS
@collective
def test_batches_may_be_uneven_or_empty(rank, replicas):
    counts, reference = (0, TOKENS, 1, 7), Model().layers[0].experts
    batches = [
        (x[:n], ids[0, :n]) for n, (x, ids) in zip(counts, map(batch, range(RANKS)), strict=True)
    ]
    inputs = [(x, ids, x[:, :TOPK]) for x, ids in batches]
    wanted = [reference(*theirs) for theirs in inputs]
    (torch.cat(wanted).square().sum() / RANKS).backward()
    with new_parallel(rank, replicas=replicas) as parallel:
        experts = Model(parallel).layers[0].experts.to(rank.device)
        with torch.inference_mode():
            inferred = experts(*rank.take(*inputs[rank.index]))
        found = experts(*rank.take(*inputs[rank.index]))
        found.square().sum().backward()
    assert_same(inferred, found.detach())
    assert_near(inferred.cpu(), wanted[rank.index].detach())
    for ours, theirs in zip(experts.parameters(), reference.parameters(), strict=True):
        assert_near(whole(ours.grad), theirs.grad)


@collective
def test_a_second_derivative_through_replicas_is_refused(rank):
    x, (ids, _) = rank.take(*batch(rank.index))
    with new_parallel(rank, replicas=1) as parallel:
        up, down = (x.new_ones(2, HIDDEN, HIDDEN, requires_grad=True) for _ in range(2))
        out = parallel(x, ids, x[:, :TOPK], up, down, activation=silu)
        (grad,) = torch.autograd.grad(out.sum(), down, create_graph=True)
        with pytest.raises(ferro_ep.UnsupportedError, match="second derivative"):
            torch.autograd.grad(grad.sum(), up)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(0, 8), (301, 24), (5, 1048)])
def test_the_fused_activation_and_its_gradients(rows, width):
    def results(function, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in (projected, weights)]
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype))

    projected, weights, grad = (
        4 * torch.randn(rows, columns + 1, device="cuda")[:, 1:]
        for columns in (2 * width, 1, width)
    )
    wanted = results(lambda projected, weights: swiglu(projected) * weights, torch.float64)
    for ours, theirs in zip(results(weighted_swiglu, torch.float32), wanted, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("expert_ranks", [4, 2])
@collective
def test_ddp_trains_it_as_one_process(rank, expert_ranks):
    reference = Model()
    with new_parallel(rank, mesh_of(rank.device.type, expert_ranks), replicas=1) as parallel:
        model = Model(parallel).to(rank.device)
        wrapped = DistributedDataParallel(parallel.exclude_from_ddp(model))
        experts = parallel.expert_parameters(model)
        others = [parameter for parameter in model.parameters() if parameter not in set(experts)]
        groups = [{"params": list(group)} for group in (experts, others, reference.parameters())]
        optimizer = torch.optim.SGD(groups, lr=0.5, momentum=0.9, foreach=True)
        for seed in range(3):
            optimizer.zero_grad()
            loss, wanted = step(wrapped, rank, seed), reference(*whole_batch(seed))
            wanted.backward()
            assert_near(mean_over_ranks(loss), wanted.detach())
            # gloo lacks some of DTensor's collectives on a GPU.
            if rank.device.type == "cpu":
                assert_near(
                    clip(experts, others), nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
                )
            optimizer.step()
    for name, parameter in model.named_parameters():
        assert_near(whole(parameter), reference.get_parameter(name).detach())


@pytest.mark.parametrize("experts", ["ignored", "sharded"])
@collective
def test_fsdp2_scales_every_gradient(rank, experts):
    mesh = mesh_of(rank.device.type, 2)
    with new_parallel(
        rank, mesh if experts == "ignored" else mesh["experts"], replicas=1
    ) as parallel:
        model = Model(parallel).to(rank.device)
        options = {"mesh": world_mesh(rank)}
        if experts == "ignored":
            options["ignored_params"] = set(parallel.expert_parameters(model))
        for layer in model.layers:
            if experts == "sharded":
                fully_shard(layer.experts, mesh=mesh["copies"])
            fully_shard(layer, **options)
        loss = step(fully_shard(model, **options), rank)
    assert_matches_one_process(model, loss, is_wrapped=True)


@collective
def test_a_wrapper_that_would_mix_the_ranks_experts_fails(rank):
    with new_parallel(rank) as parallel:
        model = Model(parallel).to(rank.device)
        with pytest.raises(RuntimeError, match="overlapping"):
            fully_shard(model, mesh=parallel.mesh)
        with pytest.raises(RuntimeError, match="DTensor"):
            DistributedDataParallel(Model(parallel).to(rank.device))


@collective
def test_a_model_from_the_meta_device_trains_in_mixed_precision(rank):
    with torch.device("meta"):
        parallel = new_parallel(rank, replicas=1)
        model = Model(parallel)
    with parallel:
        ignored, policy = parallel.expert_parameters(model), MixedPrecisionPolicy(torch.bfloat16)
        fully_shard(model, mesh=parallel.mesh, ignored_params=set(ignored), mp_policy=policy)
        model.to_empty(device=rank.device)
        for ours, theirs in zip(model.parameters(), Model().parameters(), strict=True):
            ours.detach().to_local().copy_(theirs.detach().chunk(RANKS)[rank.index])
        loss = step(model, rank)
    assert_matches_one_process(model, loss, is_wrapped=True, limit=0.03)


@collective
def test_a_checkpoint_loads_at_another_number_of_expert_ranks(rank, tmp_path):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def train(parallel, between):
        model = Model(parallel).to(rank.device)
        optimizer = torch.optim.Adam(parallel.expert_parameters(model), lr=0.01)
        between(model, optimizer)
        step(model, rank, 1)
        optimizer.step()
        return [whole(parameter) for parameter in model.parameters()]

    def save(model, optimizer):
        step(model, rank)
        optimizer.step()
        dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path)

    def load(model, optimizer):
        dcp.load(state := state_of(model, optimizer), checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    with new_parallel(rank, replicas="exact") as parallel:
        wanted = train(parallel, save)
    with new_parallel(rank, mesh_of(rank.device.type, 2)) as parallel:
        for ours, theirs in zip(train(parallel, load), wanted, strict=True):
            assert_near(ours, theirs, 1e-4)


@pytest.mark.parametrize("kind", ["reentrant", "whole", "selective"])
@collective
def test_activation_checkpointing(rank, kind):
    def policy(_, operator, *arguments, **options):
        policies, saves = checkpoint.CheckpointPolicy, operator.name() == "ferro_ep::dispatch"
        return policies.MUST_SAVE if saves else policies.PREFER_RECOMPUTE

    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        contexts = checkpoint.create_selective_checkpoint_contexts
        options["context_fn"] = functools.partial(contexts, policy)
    with new_parallel(rank, replicas="exact") as parallel:
        model = Model(parallel, functools.partial(checkpoint.checkpoint, **options))
        loss = step(model.to(rank.device), rank)
    assert_matches_one_process(model, loss)


@pytest.mark.slow
@collective
def test_it_compiles_to_one_graph_that_saves_no_replica(rank):
    backend = "inductor" if rank.device.type == "cuda" else "aot_eager"
    shapes = []
    torch.compiler.reset()
    with new_parallel(rank, replicas="exact") as parallel:
        model = Model(parallel).to(rank.device, torch.bfloat16)
        for layer in model.layers:
            layer.experts.compile(fullgraph=True, backend=backend)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: shapes.append(tensor.shape) or tensor, lambda tensor: tensor
        ):
            loss = step(model, rank)
    assert_matches_one_process(model, loss, limit=0.03)
    assert {shape[0] for shape in shapes if len(shape) == 3} == {EXPERTS // RANKS}


@pytest.mark.gpu_only
@REPLICAS
@collective
def test_a_graph_replays_a_step_with_new_routing(rank, replicas):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with new_parallel(rank, replicas=replicas) as parallel:
        with torch.cuda.stream(side):
            model = Model(parallel).to(rank.device, torch.bfloat16)
            x, routings = rank.take(*batch(rank.index))
            x = x.bfloat16()
            step(model, rank)
            model.zero_grad()
        with torch.cuda.graph(graph, stream=side):
            loss = model(x, routings)
            loss.backward()
        for seed in (1, 2):
            for held, new in zip((x, routings), batch(rank.index, seed), strict=True):
                held.copy_(new)
            graph.replay()
            assert_matches_one_process(model, loss, seed, limit=0.03)


@collective
def test_bad_arguments_are_refused_before_anything_is_sent(rank):
    def refused(match):
        return pytest.raises(ferro_ep.InvalidArgumentError, match=match)

    for options, match in (
        ({"experts": 6}, "evenly"),
        ({"replicas": True}, "'exact'"),
        ({"mesh": dist.group.WORLD}, "from_group"),
    ):
        with refused(match):
            new_parallel(rank, **options)
    with new_parallel(rank, replicas=1) as parallel:
        model = Model(parallel).to(rank.device)
        up, down = model.layers[0].experts.parameters()
        x, (ids, _) = rank.take(*batch(rank.index))
        if rank.index == 0:
            for arguments, match in (
                ((x, ids, None, up, down), "topk_weights"),
                ((x, ids, x[:, :1], up, down), "topk_weights has shape"),
                ((x[1:], ids, x[:, :TOPK], up, down), "topk_idx has shape"),
                ((x, ids, x[:, :TOPK], up), "two tensors"),
                ((x, ids, x[:, :TOPK], down, up), "two tensors"),
                ((x, ids, x[:, :TOPK], up, up), "SwiGLU needs"),
                ((x, ids, x[:, :TOPK], x, down), "each expert of this rank"),
                (
                    (x, ids, x[:, :TOPK], DTensor.from_local(x, parallel.mesh, [Replicate()])),
                    "shard",
                ),
            ):
                with refused(match):
                    parallel(*arguments)
            with refused(r"use \[8, ...\]"):
                parallel.shard(x)
        loss = step(model, rank)
    assert_matches_one_process(model, loss)

"""The compiler, dispatch modes and fake tensors."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import ferro_ep
from layer import SHARED, assert_close, dense_step, gemm_dtype, layer, leaves, new_buffer, step
from ranks import collective
from reference import HIDDEN, Job, assert_same, gather


def compiled(function, rank):
    # Inductor would spend a minute on C++ for the CPU, after the same tracing.
    backend = "inductor" if rank.device.type == "cuda" else "aot_eager"
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.seen.append(operator.name())
        return operator(*arguments, **options or {})


@collective
def test_a_compiled_rank_that_ignores_its_results_still_makes_the_calls(rank):
    def ignoring(x, ids, weights):
        buffer.combine(*buffer.dispatch(x, ids, weights))
        return x

    x, ids, weights = Job(dtype=torch.float32).inputs(rank)
    with new_buffer(rank, timeout=150, **SHARED) as buffer:
        if rank.index == 0:
            compiled(ignoring, rank)(x, ids, weights)
        else:
            out = buffer.combine(*buffer.dispatch(x, ids, weights))
            torch.testing.assert_close(out, x * (weights * (ids >= 0)).sum(1, keepdim=True))
        buffer.synchronize()


@collective
def test_compiled_code_may_change_the_weights_and_tables_after_dispatch(rank):
    def changing(x, ids, leaf):
        weights = leaf.bfloat16()
        rows, plan = buffer.dispatch(x, ids, weights)
        weights.mul_(2)
        plan.overflow.add_(1)
        return buffer.combine(rows, plan)

    x, ids, _ = Job((4, 5, 6), dtype=torch.float32).inputs(rank)
    leaf = torch.ones_like(ids, dtype=torch.float32).requires_grad_()
    with new_buffer(rank, timeout=150, **SHARED) as buffer:
        out = compiled(changing, rank)(x, ids, leaf)
        out.sum().backward()
    torch.testing.assert_close(out, x * (ids >= 0).sum(1, keepdim=True))
    torch.testing.assert_close(leaf.grad, x.sum(1, keepdim=True) * (ids >= 0), rtol=0.01, atol=0.01)


@collective
def test_a_mode_sees_each_call_as_one_operator_and_nothing_of_set_up(rank):
    job = Job(dtype=torch.float32)
    x, ids, weights = job.inputs(rank)
    x.requires_grad_()
    weights.requires_grad_()
    grad = torch.ones_like(x)
    with Recorder() as recorder, new_buffer(rank, **SHARED) as buffer:
        assert recorder.seen == []
        rows, plan = buffer.dispatch(x, ids, weights)
        buffer.combine(rows, plan).backward(grad)
    calls = [name.removeprefix("ferro_ep::") for name in recorder.seen if name != "aten::detach"]
    assert calls[:2] == ["dispatch", "combine"]
    assert [name for name in calls[2:] if "aten" not in name] == ["combine_backward", "combine"]
    assert_same(rows.detach(), gather(job.x, job.expanded(rank.index)))


@pytest.mark.parametrize("saved", ["aten", "ferro_ep"])
@collective
def test_selective_checkpointing_with_set_up_inside(rank, saved):
    def policy(_, operator, *arguments, **options):
        keeps = operator.namespace == saved and operator.name() != "aten::detach"
        policies = checkpoint.CheckpointPolicy
        return policies.MUST_SAVE if keeps else policies.PREFER_RECOMPUTE

    buffer = functools.cache(lambda: new_buffer(rank, **SHARED))
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    function = functools.partial(
        checkpoint.checkpoint,
        lambda *inputs: layer(buffer(), *inputs),
        use_reentrant=False,
        context_fn=contexts,
    )
    job = Job(dtype=gemm_dtype(rank))
    assert_close(step(function, *leaves(job, rank)), dense_step(job, rank))
    # Rows are counted when they are routed, which a saved dispatch does not repeat.
    routings = 1 if saved == "ferro_ep" else 2
    assert sum(buffer().counters().rows_by_expert) == routings * len(job.expanded(rank.index))
    buffer().close()


@pytest.mark.parametrize("tracing_mode", ["real", "fake"])
@collective
def test_a_graph_from_make_fx_follows_new_routing(rank, tracing_mode):
    def function(x, ids, weights):
        rows, plan = buffer.dispatch(x, ids, weights)
        out = buffer.combine(rows * 2, plan)
        return out, *torch.autograd.grad(out.sum(), (x, weights))

    def inputs(seed):
        x, ids, weights = Job((4, 5, 6), seed, torch.float32).inputs(rank)
        return x.requires_grad_(), ids, weights.requires_grad_()

    with new_buffer(rank, timeout=150, **SHARED) as buffer:
        graph = make_fx(function, tracing_mode=tracing_mode)(*inputs(1))
        torch.testing.assert_close(graph(*inputs(2)), function(*inputs(2)))


@collective
def test_fake_tensors_get_shapes_and_involve_no_other_rank(rank):
    inputs = Job().inputs(rank)
    with new_buffer(rank, max_rows=200) as buffer:
        if rank.index == 0:
            with FakeTensorMode() as mode:
                x, ids, weights = map(mode.from_tensor, inputs)
                rows, plan = buffer.dispatch(x.requires_grad_(), ids, weights)
                buffer.combine(rows, plan).sum().backward()
                assert (rows.shape, x.grad.shape) == ((200, HIDDEN), x.shape)
            assert buffer.dispatch_fp8(x.detach(), ids)[1].shape == (200, HIDDEN // 128)
            fp4 = buffer.dispatch_fp8(x.detach(), ids, scale_format="nvfp4", tiled=True)
            assert (fp4[0].shape, fp4[1].shape) == ((200, HIDDEN // 2), (256, HIDDEN // 16))
        assert sum(buffer.counters().rows_by_expert) == 0


@collective
def test_compiled_code_takes_a_dtensor_and_a_parameter(rank):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    def function(x, ids, weights):
        return buffer.combine(*buffer.dispatch(x, ids, weights))

    mesh = DeviceMesh.from_group(dist.group.WORLD, rank.device.type)
    x, ids, weights = Job((6, 6, 6), dtype=torch.float32).inputs(rank)
    sharded, parameter = DTensor.from_local(x, mesh, [Shard(0)]), torch.nn.Parameter(weights)
    with new_buffer(rank, timeout=150, **SHARED) as buffer:
        assert_same(compiled(function, rank)(sharded, ids, parameter), function(x, ids, weights))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@collective
def test_jit_trace_is_refused_rather_than_given_constants(rank):
    x, ids, _ = Job().inputs(rank)
    with new_buffer(rank) as buffer:
        rows, plan = buffer.dispatch(x, ids)
        for call in (lambda x: buffer.dispatch(x, ids)[0], lambda _: buffer.combine(rows, plan)):
            with pytest.raises(ferro_ep.UnsupportedError, match="trace"):
                torch.jit.trace(call, x, check_trace=False)

"""torchtitan's own routed experts and token dispatchers, on the drop-in."""

import functools
import importlib
import sys
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from ferro_ep.deep_ep._alias import activate
from ranks import RANKS, collective
from trainers import (
    EXPERTS,
    HIDDEN,
    TOKENS,
    TOPK,
    WIDTH,
    assert_close,
    dense_step,
    expert_weights,
    noise,
    own_experts,
    replayed,
    within_budget,
)


@functools.cache
def set_up(device):
    """Imports torchtitan, which expects a later PyTorch and a GPU, and gives it its mesh."""
    activate()
    # The layer imports the auxiliary loss, which imports the optimizers and their dependencies.
    sys.modules["torchtitan.components.optim"] = mock.Mock()
    opaque = importlib.import_module("torch._library.opaque_object")
    base = getattr(opaque, "CustomClassBase", getattr(opaque, "OpaqueBase", object))
    schemas = importlib.import_module("torch._library.infer_schema")
    register = opaque.register_opaque_type

    def register_as_result_too(cls, **options):
        register(cls, **options)
        schemas.SUPPORTED_RETURN_TYPES[cls] = opaque.get_opaque_type_name(cls)

    with (
        mock.patch.object(opaque, "CustomClassBase", base, create=True),
        mock.patch.object(opaque, "register_opaque_type", register_as_result_too),
        mock.patch.object(torch, "compile", lambda function=None, **_: function or (lambda f: f)),
    ):
        from torchtitan.distributed import spmd_types
        from torchtitan.distributed.deepep import deepep, hybridep
        from torchtitan.models.common import moe  # noqa: F401

    deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
    deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")
    for name in ("dispatch", "combine", "dispatch_bwd", "combine_bwd"):
        operator = getattr(hybridep, f"_{name}_impl")
        operator.register_kernel("cpu", operator._init_fn)
    mesh = init_device_mesh(device, (RANKS,), mesh_dim_names=("ep",))
    spmd_types._MESH_TLS.sparse_mesh = mesh


def new_layer(rank, dispatcher, **options):
    set_up(rank.device.type)
    from torchtitan.models.common.linear import GroupedLinear
    from torchtitan.models.common.moe import moe, token_dispatcher

    linear = functools.partial(GroupedLinear.Config, group_size=EXPERTS)
    layer = moe.RoutedExperts.Config(
        w13=linear(in_features=HIDDEN, out_features=WIDTH, num_linears=2),
        w2=linear(in_features=WIDTH, out_features=HIDDEN),
        token_dispatcher=getattr(token_dispatcher, f"{dispatcher}TokenDispatcher").Config(
            num_experts=EXPERTS,
            top_k=TOPK,
            hidden_dim=HIDDEN,
            num_max_tokens_per_rank=TOKENS,
            **options,
        ),
    ).build()
    up, down = (own_experts(rank, weights).clone() for weights in expert_weights(rank))
    layer.w13.weight = torch.nn.Parameter(up.unflatten(1, (2, WIDTH)))
    layer.w2.weight = torch.nn.Parameter(down)
    layer.token_dispatcher.init_buffer()
    return layer


def batch(rank, seed):
    """The tokens, their experts, the scores of those, and the output's gradient."""
    seed = 10 * (seed * RANKS + rank.index + 1)
    scores, ids = noise(rank, seed, TOKENS, EXPERTS).float().softmax(1).topk(TOPK)
    x, grad = (noise(rank, seed + i, TOKENS, HIDDEN) for i in (1, 2))
    return x, ids, scores, grad


def step(layer, x, ids, scores, grad):
    x, scores = x.detach().requires_grad_(), scores.detach().requires_grad_()
    out = layer(x, scores, ids, None)
    leaves = x, layer.w13.weight, layer.w2.weight, scores
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def dense(rank, x, ids, scores, grad, rows=None, alignment=1):
    scores = scores.detach().requires_grad_()
    probs = scores.new_zeros(TOKENS, EXPERTS).scatter(1, ids, scores)
    if rows is not None:
        probs = probs * within_budget(probs > 0, rows, alignment)
    return [*dense_step(rank, x, lambda _: probs, grad), scores.grad]


@pytest.mark.parametrize(
    ("dispatcher", "options"),
    [
        ("DeepEP", {}),
        ("HybridEP", {}),
        ("HybridEP", {"pad_multiple": 32}),
        ("HybridEP", {"pad_multiple": 32, "non_blocking_capacity_factor": 1.0}),
    ],
    ids=["deepep", "hybridep", "hybridep_padded", "hybridep_non_blocking"],
)
@collective
def test_a_layer_trains(rank, dispatcher, options):
    layer = new_layer(rank, dispatcher, **options)
    for seed in range(2):
        assert_close(step(layer, *batch(rank, seed)), dense(rank, *batch(rank, seed)))


@collective
def test_inference_takes_the_expanded_layout(rank):
    layer = new_layer(rank, "DeepEP", cuda_graph_compatible=True)
    x, ids, scores, _ = inputs = batch(rank, 0)
    with torch.no_grad():
        out = layer(x, scores, ids, None)
    assert_close([out], dense(rank, *inputs)[:1])


@collective
def test_rows_past_the_capacity_are_dropped_and_flagged(rank):
    layer = new_layer(rank, "HybridEP", pad_multiple=16, non_blocking_capacity_factor=0.25)
    from torchtitan.distributed.deepep import hybridep

    hybridep.reset_hybridep_over_budget()
    found = step(layer, *batch(rank, 0))
    assert hybridep.check_hybridep_over_budget()
    assert_close(found, dense(rank, *batch(rank, 0), TOKENS * RANKS * TOPK // 4, 16))


@pytest.mark.gpu_only
@collective
def test_a_graph_replays_a_training_step(rank):
    layer = new_layer(rank, "HybridEP", pad_multiple=32, non_blocking_capacity_factor=1.0)
    inputs = batch(rank, 0)
    replay = replayed(lambda: step(layer, *inputs))
    for seed in (1, 2):
        for tensor, values in zip(inputs, batch(rank, seed), strict=True):
            tensor.copy_(values)
        assert_close(replay(), dense(rank, *inputs))

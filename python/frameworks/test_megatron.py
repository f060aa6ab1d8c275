"""Megatron-Core's own MoE layer with its flex dispatcher, on the drop-in."""

import contextlib
import functools
import importlib.util
import sys
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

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
    within_budget,
)

HYBRID = {"moe_flex_dispatcher_backend": "hybridep"}


class CpuForCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if options and options.get("device") == "cuda":
            options = {**options, "device": "cpu"}
        return function(*arguments, **options or {})


@functools.cache
def set_up():
    activate()
    # Compiling Megatron's activation functions would take minutes.
    torch.compiler.set_stance("force_eager")
    if importlib.util.find_spec("triton") is None:
        # These hold the Triton kernels of features that the tests leave off.
        for name in ("transformer.moe.ops.paged_stash", "ssm.ops.common.causal_conv1d_varlen"):
            sys.modules[f"megatron.core.{name}"] = mock.Mock()
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS)


@contextlib.contextmanager
def new_layer(rank, **options):
    """On the CPU, whatever Megatron would put on the GPU goes there."""
    set_up()
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer.moe.fused_a2a import reset_fused_a2a_buffers
    from megatron.core.transformer.transformer_config import TransformerConfig

    with contextlib.ExitStack() as stack:
        if rank.device.type == "cpu":
            stack.enter_context(CpuForCuda())
            stack.enter_context(mock.patch("torch.cuda.current_device", return_value="cpu"))
        stack.callback(reset_fused_a2a_buffers)
        config = TransformerConfig(
            num_layers=1,
            hidden_size=HIDDEN,
            num_attention_heads=1,
            num_moe_experts=EXPERTS,
            moe_ffn_hidden_size=WIDTH,
            moe_router_topk=TOPK,
            moe_router_dtype="fp32",
            moe_router_load_balancing_type="none",
            moe_token_dispatcher_type="flex",
            expert_model_parallel_size=RANKS,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=False,
            bf16=True,
            params_dtype=torch.bfloat16,
            use_cpu_initialization=True,
            **options,
        )
        build = get_moe_module_spec(use_te=False, num_experts=EXPERTS, moe_grouped_gemm=False)
        layer = build(config=config, layer_number=1).to(rank.device)
        up, down = (own_experts(rank, weights) for weights in expert_weights(rank))
        layer.router.weight.data.copy_(noise(rank, 3, EXPERTS, HIDDEN, scale=HIDDEN**-0.5))
        for index, expert in enumerate(layer.experts.local_experts):
            expert.linear_fc1.weight.data.copy_(up[index])
            expert.linear_fc2.weight.data.copy_(down[index])
        yield layer


def check_a_step(rank, layer, tokens, choose=lambda routing_map, probs: routing_map):
    """`choose` gives the slots that are left of those that the router has chosen."""
    x, grad = (noise(rank, 10 * (rank.index + 1) + i, tokens, HIDDEN) for i in range(2))
    layer.zero_grad()
    out, _ = layer(x.requires_grad_()[:, None])
    out.backward(grad[:, None])
    gradients = [
        torch.stack([getattr(expert, name).weight.grad for expert in layer.experts.local_experts])
        for name in ("linear_fc1", "linear_fc2")
    ]
    router = layer.router.weight.detach().float().requires_grad_()

    def probs_of(x):
        logits, ids = (x @ router.T).topk(TOPK)
        probs = x.new_zeros(tokens, EXPERTS).scatter(1, ids, logits.softmax(1))
        return probs * choose(probs > 0, probs)

    wanted = dense_step(rank, x, probs_of, grad)
    assert_close([out, x.grad, *gradients, layer.router.weight.grad], [*wanted, router.grad])


@pytest.mark.parametrize(
    "options",
    [
        {"moe_flex_dispatcher_backend": "deepep"},
        {"moe_flex_dispatcher_backend": "deepepv2"},
        HYBRID,
        {**HYBRID, "moe_hybridep_routing_map_mode": "bool"},
        {**HYBRID, "moe_permute_fusion_into_hybridep": True},
    ],
    ids=["deepep", "deepepv2", "hybridep", "hybridep_map", "hybridep_fused"],
)
@collective
def test_a_layer_trains_on_batches_that_grow(rank, options):
    with new_layer(rank, **options) as layer:
        for tokens in (TOKENS, 2 * TOKENS):
            check_a_step(rank, layer, tokens)


@collective
def test_hybridep_gets_ids_and_pads_uneven_batches(rank):
    with new_layer(rank, **HYBRID, moe_hybridep_pad_uneven_dispatch_inputs=True) as layer:
        assert layer.token_dispatcher._comm_manager.dense_routing_supported
        check_a_step(rank, layer, 30 + 20 * rank.index)


@collective
def test_hybridep_pads_each_expert_to_its_capacity(rank):
    def likeliest(routing_map, probs):
        tokens = probs.topk(TOKENS * TOPK // EXPERTS, 0).indices
        return torch.zeros_like(routing_map).scatter(0, tokens, True)

    capacity = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
    with new_layer(rank, **HYBRID, **capacity) as layer:
        check_a_step(rank, layer, TOKENS, likeliest)


@collective
def test_hybridep_drops_and_flags_the_rows_past_a_rank_s_budget(rank):
    rows = TOKENS * TOPK * 3 // 4
    with new_layer(rank, **HYBRID) as layer:
        # The configuration allows this option only with Transformer Engine's grouped GEMM.
        layer.token_dispatcher._comm_manager.moe_expert_rank_capacity_factor = 0.75
        aligned = "megatron.core.transformer.moe.token_dispatcher.get_align_size_for_quantization"
        with mock.patch(aligned, return_value=16):
            check_a_step(rank, layer, TOKENS, lambda chosen, _: within_budget(chosen, rows, 16))
        assert layer.token_dispatcher.check_over_budget()

"""vLLM's own all-to-all managers, modular MoE kernel and DeepEP adapters, on the drop-in.

The experts' GEMMs, vLLM's GPU kernels and the rest of the server are mocked.
"""

import functools
import importlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import servers
from ranks import RANKS, collective, topology
from servers import BLOCK, EXPERTS, HIDDEN, LIMIT, LOCAL, TOKENS, TOPK

MOE = "vllm.model_executor.layers.fused_moe"
MODULES = {
    "envs": "vllm.envs",
    "math": "vllm.utils.math_utils",
    "ubatching": "vllm.v1.worker.ubatching",
    "base": "vllm.distributed.device_communicators.base_device_communicator",
    "managers": "vllm.distributed.device_communicators.all2all",
    "kernel": f"{MOE}.modular_kernel",
    "reduce": f"{MOE}.topk_weight_and_reduce",
    "normal": f"{MOE}.prepare_finalize.deepep_ht",
    "low_latency": f"{MOE}.prepare_finalize.deepep_ll",
    "v2": f"{MOE}.prepare_finalize.deepep_v2",
}
CONFIG = SimpleNamespace(parallel_config=SimpleNamespace(enable_fault_tolerance=False))
FP8 = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])


def quantize_input(x, scale, quant_dtype, *_, **__):
    return (x, scale) if quant_dtype is None else servers.quantize(x)


def globalize(ids, rows_up_to_rank, offset, experts):
    """Stands in for a Triton kernel."""
    is_row = torch.arange(len(ids), device=ids.device) < rows_up_to_rank[-1]
    return (ids + offset).where((ids >= 0) & is_row[:, None], -1)


@functools.cache
def vllm():
    batches = SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor(TOKENS))
    mocked = {
        "vllm.config": {"get_current_vllm_config": lambda: CONFIG},
        "vllm.distributed.parallel_state": {"in_the_same_node_as": lambda *_, **__: [True]},
        "vllm.forward_context": {
            "get_forward_context": lambda: SimpleNamespace(dp_metadata=batches)
        },
        "vllm.platforms": {
            "current_platform": mock.Mock(is_cuda=lambda: False, is_rocm=lambda: False)
        },
        "vllm.utils.torch_utils": {"PIN_MEMORY": False},
        f"{MOE}.moe_output": {"UnfinalizedMoEOutput": type("UnfinalizedMoEOutput", (), {})},
        f"{MOE}.utils": {
            "moe_kernel_quantize_input": quantize_input,
            "_resize_cache": lambda cache, shape: cache[: torch.Size(shape).numel()].view(shape),
        },
    }
    servers.PartialImport("vllm", MODULES.values(), mocked)
    found = SimpleNamespace(**{key: importlib.import_module(it) for key, it in MODULES.items()})
    found.v2._globalize_recv_topk_idx = globalize
    return found


def moe_layer(rank, adapter, fp8):
    is_batched = isinstance(adapter, vllm().low_latency.DeepEPLLPrepareAndFinalize)

    def apply(output, hidden_states, a1q_scale, topk_ids, topk_weights, expert_tokens_meta, **_):
        rows = servers.restored(hidden_states, a1q_scale)
        if is_batched:
            results = servers.on_rows_by_expert(rank, rows, expert_tokens_meta.expert_num_tokens)
        else:
            local_ids = topk_ids - rank.index * LOCAL
            results = servers.on_compact_rows(rank, rows, local_ids, topk_weights)
        output.copy_(results)

    def workspace_shapes(rows, *_):
        return (0,), (0,), (LOCAL, rows, HIDDEN) if is_batched else (rows, HIDDEN)

    reduce = vllm().reduce
    experts = mock.Mock(
        apply=apply,
        workspace_shapes=workspace_shapes,
        workspace_dtype=lambda dtype: dtype,
        output_hidden_dim=lambda hidden: hidden,
        moe_problem_size=lambda rows, *_: (LOCAL, rows.shape[-2], HIDDEN, HIDDEN, TOPK),
        expects_unquantized_inputs=False,
        finalize_weight_and_reduce_impl=(
            reduce.TopKWeightAndReduceDelegate if is_batched else reduce.TopKWeightAndReduceNoOP
        ),
        quant_config=mock.Mock(
            quant_dtype=torch.float8_e4m3fn if fp8 else None,
            is_block_quantized=fp8,
            block_shape=[BLOCK, BLOCK] if fp8 else None,
            a1_scale=None,
            a2_scale=None,
            act_scale_is_tensor_wide=lambda scale: False,
        ),
        **{
            "moe_config.moe_parallel_config": mock.Mock(
                dp_size=RANKS, use_passthrough_all2all=False
            )
        },
    )
    kernel, no_weights = (
        vllm().kernel.FusedMoEKernelModularImpl(adapter, experts),
        torch.empty(LOCAL),
    )
    return lambda x, ids, weights: kernel.apply(
        x, no_weights, no_weights, ids, weights, global_num_experts=EXPERTS
    )


def low_latency(rank, fp8, group):
    manager = vllm().managers.DeepEPLLAll2AllManager(group)
    shape = {
        "max_num_tokens_per_dp_rank": LIMIT,
        "token_hidden_size": HIDDEN,
        "num_ep_ranks": RANKS,
    }
    buffer = manager.get_handle(
        {**shape, "num_global_experts": EXPERTS, "num_local_experts": LOCAL}
    )
    adapter = vllm().low_latency.DeepEPLLPrepareAndFinalize(buffer, LIMIT, RANKS, fp8)
    return manager, moe_layer(rank, adapter, fp8)


@FP8
@collective
def test_high_throughput(rank, fp8):
    with mock.patch.dict(os.environ, VLLM_DEEPEP_BUFFER_SIZE_MB="32"):
        manager = vllm().managers.DeepEPHTAll2AllManager(dist.group.WORLD)
        buffer = manager.get_handle({})
    adapter = vllm().normal.DeepEPHTPrepareAndFinalize(buffer, RANKS, RANKS, rank.index * LOCAL)
    servers.check_layer(rank, moe_layer(rank, adapter, fp8), fp8, captures=False)
    manager.destroy()


@FP8
@collective
def test_low_latency(rank, fp8):
    manager, layer = low_latency(rank, fp8, dist.group.WORLD)
    servers.check_layer(rank, layer, fp8, captures=True)
    manager.destroy()


@FP8
@pytest.mark.parametrize("limit", [LIMIT, 2048])
@collective
def test_v2(rank, fp8, limit):
    manager = vllm().managers.DeepEPV2All2AllManager(dist.group.WORLD)
    # That check asks NCCL.
    manager._gin_checked = True
    shape = {"num_max_tokens_per_rank": limit, "hidden": HIDDEN, "num_topk": TOPK}
    buffer = manager.get_handle({**shape, "use_fp8_dispatch": fp8, "num_experts": EXPERTS})
    adapter = vllm().v2.DeepEPV2PrepareAndFinalize(
        buffer, RANKS, RANKS, rank.index * LOCAL, EXPERTS, TOPK, fp8
    )
    servers.check_layer(rank, moe_layer(rank, adapter, fp8), fp8, captures=True)
    manager.destroy()


@pytest.mark.parametrize("domains", ["auto", "nolocal"])
@collective
def test_the_survivors_recover_from_a_fault(rank, domains):
    with (
        topology(domains, "libfabric"),
        mock.patch.dict(os.environ, FERRO_EP_TIMEOUT="3"),
        mock.patch.object(CONFIG.parallel_config, "enable_fault_tolerance", True),
    ):
        manager, layer = low_latency(rank, False, dist.group.WORLD)
    # vLLM would make these on the GPU.
    masks = type(manager)
    masks._mask, masks._last_mask = torch.zeros(2, RANKS, dtype=torch.int32, device=rank.device)
    x, ids, weights = servers.batch(rank, tokens=(5, 6, 7))
    servers.assert_dense(layer(x, ids, weights), x, ids, weights)
    assert not manager.query_fault()
    if rank.index == 0:
        # To the others, this is the end of its process.
        manager._buffer._roll_call.close()
    else:
        layer(x, ids, weights)
        assert manager.query_fault()
        with mock.patch.object(
            torch.accelerator, "synchronize", torch.get_device_module(rank.device).synchronize
        ):
            manager.clean_buffers()
            masks._last_mask = torch.zeros_like(masks._mask)
            manager.update_mask(0)
        servers.assert_dense(layer(x, ids, weights), x, ids, weights * (ids >= LOCAL))
        assert not manager.query_fault()
    dist.barrier()
    manager.destroy()

"""SGLang's own DeepEP dispatchers, on the drop-in.

The experts' GEMMs, SGLang's GPU kernels and the rest of the server are mocked.
"""

import contextlib
import functools
import importlib
import logging
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import servers
from ranks import collective
from servers import EXPERTS, HIDDEN, LIMIT, LOCAL, TOPK

MOE = "sglang.srt.layers.moe"
MODULES = {
    "environ": "sglang.srt.environ",
    "utils": f"{MOE}.utils",
    "base": f"{MOE}.token_dispatcher.base",
    "v1": f"{MOE}.token_dispatcher.deepep",
    "v2": f"{MOE}.token_dispatcher.deepep_v2",
}
SHAPE = {
    "router_topk": TOPK,
    "num_experts": EXPERTS,
    "num_local_experts": LOCAL,
    "hidden_size": HIDDEN,
    "params_dtype": torch.bfloat16,
}
SERVER = SimpleNamespace(buffers={}, prefills=False)
FP8 = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])


@functools.cache
def sglang():
    gemm = SimpleNamespace(
        ENABLE_JIT_DEEPGEMM=True,
        DEEPGEMM_NEED_TMA_ALIGNED_SCALES=True,
        DEEPGEMM_SCALE_UE8M0=False,
        DEEPGEMM_BLACKWELL=False,
    )
    absent = ("is_npu", "is_hip", "is_sail", "is_blackwell", "is_flashinfer_available")
    mocked = {
        "sglang.kernels.ops.quantization.fp8_kernel": {
            "sglang_per_token_group_quant_fp8": servers.quantize
        },
        "sglang.srt.layers": {"deep_gemm_wrapper": gemm},
        "sglang.srt.layers.dp_attention": {"get_is_extend_in_batch": lambda: SERVER.prefills},
        "sglang.srt.runtime_context": {
            "get_resources": lambda: SERVER,
            "get_server_args": lambda: None,
        },
        "sglang.srt.utils": dict.fromkeys(absent, lambda: False),
        "sglang.srt.utils.aiter": {"use_aiter": lambda: False},
    }
    servers.PartialImport("sglang", MODULES.values(), mocked)
    logging.Logger.info_once = logging.Logger.info
    found = SimpleNamespace(**{key: importlib.import_module(it) for key, it in MODULES.items()})
    found.v1.get_deepep_config = lambda: ""
    return found


@contextlib.contextmanager
def server(**environment):
    gpu = SimpleNamespace(multi_processor_count=16)
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.dict(SERVER.buffers, clear=True),
        contextlib.nullcontext()
        if torch.cuda.is_available()
        else mock.patch.object(torch.cuda, "get_device_properties", return_value=gpu),
    ):
        yield
        for state in SERVER.buffers.values():
            state.buffer.destroy()


def check_decode_and_prefill(rank, dispatcher, experts, fp8):
    def layer(x, ids, weights):
        received = dispatcher.dispatch(x, SimpleNamespace(topk_ids=ids, topk_weights=weights))
        rows = servers.restored(received.hidden_states, received.hidden_states_scale)
        return dispatcher.combine(experts(rows, received))

    dispatcher.prebuild()
    for step, SERVER.prefills in enumerate((False, True, False)):
        servers.check_layer(rank, layer, fp8, captures=step == 0)


@FP8
@pytest.mark.parametrize("hooks", [False, True], ids=["events", "hooks"])
@collective
def test_v1(rank, fp8, hooks):
    v1 = sglang().v1

    def experts(rows, received):
        ids, weights = received.topk_ids, received.topk_weights
        if SERVER.prefills:
            results = servers.on_compact_rows(rank, rows, ids, weights)
            return v1.DeepEPNormalCombineInput(results, ids, weights)
        results = servers.on_rows_by_expert(rank, rows, received.masked_m)
        return v1.DeepEPLLCombineInput(results, ids, weights)

    with server(SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=str(LIMIT)):
        options = {"async_finish": True, "return_recv_hook": hooks}
        dispatcher = v1.DeepEPDispatcher(dist.group.WORLD, **SHAPE, **options)
        dispatcher.set_quant_config({"dispatcher_output_dtype": "fp8" if fp8 else "bf16"})
        check_decode_and_prefill(rank, dispatcher, experts, fp8)


@FP8
@pytest.mark.parametrize(("limit", "expands"), [(LIMIT, "1"), (LIMIT, "0"), (1024, "1")])
@collective
def test_v2(rank, fp8, limit, expands):
    v2 = sglang().v2

    def experts(rows, received):
        weights = received.topk_weights
        if not received.is_expanded:
            results = servers.on_compact_rows(rank, rows, received.topk_ids, weights)
            return v2.DeepEPv2CombineInput(results, None)
        # An expert's rows start where those of the one before end, rounded up to the alignment.
        ends, index = (
            received.psum_num_recv_tokens_per_expert,
            torch.arange(len(rows), device=rows.device),
        )
        expert = (index[:, None] >= ends + -ends % received.expert_alignment).sum(1)
        is_used = index < ends[expert.clamp(max=LOCAL - 1)]
        results = rows * servers.gains(expert + rank.index * LOCAL) * weights[:, None]
        return v2.DeepEPv2CombineInput(results.where(is_used[:, None], torch.nan).bfloat16(), None)

    with (
        server(
            SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK=str(limit),
            SGLANG_DEEPEP_V2_ENABLE_PREFILL_EXPAND=expands,
        ),
    ):
        dispatcher = v2.DeepEPv2Dispatcher(dist.group.WORLD, **SHAPE, use_fp8_dispatch=fp8)
        check_decode_and_prefill(rank, dispatcher, experts, fp8)

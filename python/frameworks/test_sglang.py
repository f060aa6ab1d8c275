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
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

import servers
from layer import slow_producer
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


@contextlib.contextmanager
def decoding_dispatcher(**quant_config):
    SERVER.prefills = False
    with server(SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=str(LIMIT)):
        dispatcher = sglang().v1.DeepEPDispatcher(dist.group.WORLD, **SHAPE, return_recv_hook=True)
        dispatcher.set_quant_config(quant_config)
        yield dispatcher


@pytest.mark.parametrize("per_token", [False, True], ids=["global_scale", "per_token"])
@collective
def test_v1_with_nvfp4(rank, per_token):
    v1, (x, ids, weights) = sglang().v1, servers.batch(rank)
    global_scale = torch.tensor(24.0, device=rank.device)
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=rank.device)

    def quantize(x):
        # On a GPU, torchao divides by a reciprocal, and so rounds ties otherwise.
        padded, inverse = torch.cat([x, x.new_ones(1, HIDDEN)]).cpu(), 1 / global_scale.cpu()
        scales, rows = nvfp4_quantize(padded, 16, inverse)
        return rank.take(rows[:-1], scales[:-1].view(torch.uint8), inverse.expand(len(x)))

    def values(rows, scales):
        codes = torch.stack([rows & 15, rows >> 4], -1).flatten(-2).long()
        return torch.cat([e2m1, -e2m1])[codes] * scales.float().repeat_interleave(16, -1)

    config = {"input_global_scale": global_scale, "nvfp4_per_token_activation": per_token}
    with (
        mock.patch.object(v1, "_quantize_per_token_nvfp4", quantize),
        decoding_dispatcher(dispatcher_output_dtype="nvfp4", **config) as dispatcher,
    ):
        received = dispatcher.dispatch(x, SimpleNamespace(topk_ids=ids, topk_weights=weights))
        rows, swizzled, _, _, counts, _, by_row = received
        rows = rows if per_token else rows.permute(2, 0, 1)
        scales = swizzled.permute(5, 2, 1, 0, 4, 3).reshape(LOCAL, -1, HIDDEN // 16)
        rows = values(rows, scales[:, : rows.shape[1]])
        rows = rows * by_row[..., None] if per_token else rows / global_scale
        results = servers.on_rows_by_expert(rank, rows, counts)
        out = dispatcher.combine(v1.DeepEPLLCombineInput(results, ids, weights))
    rows, scales, _ = quantize(x)
    sent = values(rows, scales.view(torch.float8_e4m3fn)) / global_scale
    servers.assert_dense(out, sent, ids, weights)


@pytest.mark.parametrize("blackwell", [False, True], ids=["comp_signal", "src_signals"])
@collective
def test_v1_with_single_batch_overlap(rank, blackwell):
    v1, (x, ids, weights), is_cuda = sglang().v1, servers.batch(rank), rank.device.type == "cuda"
    stream, event = (torch.cuda.Stream(), torch.cuda.Event()) if is_cuda else 2 * [mock.Mock()]
    signal = torch.zeros(LOCAL * 2, dtype=torch.int32, device=rank.device)
    overlap = {"overlap": True, "num_sms": 3, "signal": signal, "threshold": 4}
    with (
        mock.patch.object(v1, "is_blackwell", return_value=blackwell),
        contextlib.nullcontext()
        if is_cuda
        else mock.patch.object(torch.cuda, "stream", contextlib.nullcontext),
        decoding_dispatcher(dispatcher_output_dtype="bf16") as dispatcher,
    ):
        received = dispatcher.dispatch(x, SimpleNamespace(topk_ids=ids, topk_weights=weights))
        results = servers.on_rows_by_expert(rank, received.hidden_states, received.masked_m)
        rows = torch.full_like(results, torch.nan)
        arguments = SimpleNamespace(stream=stream, wait_event=event, **overlap)
        dispatcher.set_overlap_args(arguments, {"block_m": 64, "threshold": 4})
        with slow_producer([(rows, results, signal)], threshold=4):
            event.record()
            out = dispatcher.combine(v1.DeepEPLLCombineInput(rows, ids, weights))
    servers.assert_dense(out, x, ids, weights)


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

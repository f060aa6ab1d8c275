"""MXFP8 and NVFP4, bit for bit against torchao's."""

import pytest
import torch
import torch.distributed as dist
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked

from ferro_ep import deep_ep
from layer import SHARED, new_buffer
from ranks import RANKS, collective
from reference import EXPERTS, HIDDEN, LOCAL, MAX_TOKENS, Job, assert_same, gather

GLOBAL_SCALE = torch.tensor(37.5)
CAPACITY = RANKS * MAX_TOKENS


def job_of_many_magnitudes(dtype=torch.bfloat16):
    job = Job(dtype=dtype)
    for x in job.x:
        exponents = torch.randint(-12, 5, (len(x), HIDDEN // 8, 1), generator=job.generator)
        x.view(-1, HIDDEN // 8, 8).mul_(exponents.exp2())
    return job


def quantized(x, scale_format):
    if scale_format == "mxfp8":
        scales, rows = to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    else:
        scales, rows = nvfp4_quantize(x, per_tensor_scale=1 / GLOBAL_SCALE)
    return rows, scales.view(len(x), -1)


def assert_same_tiles(found, wanted, rows):
    """The first rows of `found`, which has so many `rows` in all, are `wanted`."""
    padded = torch.zeros(2, rows, wanted.shape[1], dtype=torch.uint8)
    padded[0, : len(wanted)], padded[1, : len(wanted)] = wanted.view(torch.uint8), 1
    is_written = to_blocked(padded[1]).bool()
    assert found.dtype == wanted.dtype
    assert_same(
        found.view(torch.uint8).cpu().flatten()[is_written], to_blocked(padded[0])[is_written]
    )


@pytest.mark.parametrize("mode", [SHARED, {"mode": "latency"}], ids=["throughput", "latency"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("scale_format", ["mxfp8", "nvfp4"])
@collective
def test_the_native_dispatch(rank, scale_format, dtype, mode):
    job, options = job_of_many_magnitudes(dtype), {"scale_format": scale_format}
    if scale_format == "nvfp4":
        options["global_scale"] = GLOBAL_SCALE.to(rank.device)
    wanted, wanted_scales = quantized(gather(job.x, job.expanded(rank.index)), scale_format)
    with new_buffer(rank, **mode) as buffer, torch.no_grad():
        rows, scales, _ = buffer.dispatch_fp8(*job.inputs(rank), exact=True, **options)
        assert_same(rows, wanted)
        assert_same(scales, wanted_scales)
        for exact in (False, True):
            started = buffer.start_dispatch_fp8(
                *job.inputs(rank), exact=exact, tiled=True, **options
            )
            rows, scales, _ = started.finish()
            assert_same(rows[: len(wanted)], wanted)
            assert_same_tiles(scales, wanted_scales, len(rows))


def check_experts(rank, job, rows, swizzled):
    assert swizzled.shape == (32, 4, 1, 4, HIDDEN // 64, LOCAL)
    for expert, places in enumerate(job.by_expert(rank.index)):
        wanted, scales = quantized(gather(job.x, places), "nvfp4")
        assert_same(rows[expert, : len(places)], wanted)
        assert_same_tiles(swizzled[..., expert].permute(2, 4, 0, 1, 3), scales, CAPACITY)


@collective
def test_the_drop_in_quantizes_to_nvfp4(rank):
    job, buffer = job_of_many_magnitudes(), deep_ep.Buffer(dist.group.WORLD)
    options = {"use_nvfp4": True, "x_global_scale": GLOBAL_SCALE.to(rank.device)}
    x, ids, _ = job.inputs(rank)
    (rows, scales), *_ = buffer.low_latency_dispatch(x, ids, MAX_TOKENS, EXPERTS, **options)
    assert rows.shape == (CAPACITY, HIDDEN // 2, LOCAL)
    check_experts(rank, job, rows.permute(2, 0, 1), scales)
    buffer.destroy()


@pytest.mark.parametrize("swizzles", [True, False])
@collective
def test_the_drop_in_moves_nvfp4_with_a_scale_for_each_token(rank, swizzles):
    job, buffer = job_of_many_magnitudes(), deep_ep.Buffer(dist.group.WORLD)
    x, ids, weights = job.inputs(rank)
    sent = [it[: len(x)] for it in quantized(torch.cat([x.cpu(), job.x[0]]), "nvfp4")]
    (rows, scales, by_row), _, handle, _, receive = buffer.low_latency_dispatch_fp4(
        *(*rank.take(*sent), ids, MAX_TOKENS, EXPERTS, weights[:, 0]),
        return_recv_hook=True,
        swizzle_scales=swizzles,
    )
    receive()
    if swizzles:
        check_experts(rank, job, rows, scales)
    for expert, places in enumerate(job.by_expert(rank.index)):
        assert_same(by_row[expert, : len(places)], gather(job.weights, places)[:, 0])
        if not swizzles:
            assert_same(scales[expert, : len(places)], quantized(gather(job.x, places), "nvfp4")[1])
    ones = buffer.get_next_low_latency_combine_buffer(handle).fill_(1)
    out = buffer.low_latency_combine(ones, ids, weights, handle)[0]
    wanted = (weights * (ids >= 0)).sum(1, keepdim=True).expand(-1, HIDDEN)
    torch.testing.assert_close(out, wanted.bfloat16())
    buffer.destroy()

"""Times a whole MoE layer, forward and backward, with each way of moving its tokens.

    torchrun --standalone --nproc-per-node 8 benches/moe_layer.py

All ways share the experts' code, and must agree on the output and the gradients before they are
timed. It prints a JSON line for each: the slowest rank's time, as the median of the rounds.
Ranks that share a GPU need scripts/with-mps, and all_to_all_single then runs on gloo, not NCCL.
"""

import argparse
import importlib
import importlib.util
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

import ferro_ep

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


class Experts:
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self.count, hidden = options.experts // dist.get_world_size(), options.hidden
        self.gate_up, self.down = (
            (torch.randn(self.count, rows, columns, device=device) / rows**0.5)
            .bfloat16()
            .requires_grad_()
            for rows, columns in ((hidden, 2 * options.width), (options.width, hidden))
        )

    def first_half(self, rows: Tensor, offsets: Tensor) -> Tensor:
        gate, up = torch._grouped_mm(rows, self.gate_up, offs=offsets).chunk(2, 1)
        return functional.silu(gate) * up

    def second_half(self, rows: Tensor, offsets: Tensor) -> Tensor:
        return torch._grouped_mm(rows, self.down, offs=offsets)

    def on_unsorted(self, rows: Tensor, ids: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Permutes rows by their local ids, applies the weighted experts, and sums them back."""
        slots = ids.flatten().argsort(stable=True)[ids.numel() - int(counts.sum()) :]
        sources, offsets = slots // ids.shape[1], counts.cumsum(0).to(rows.device, torch.int32)
        # The narrow activations are the cheapest place for the weights.
        inner = self.first_half(rows.index_select(0, sources), offsets)
        inner = (inner * weights.flatten()[slots, None]).to(rows.dtype)
        return torch.zeros_like(rows).index_add_(0, sources, self.second_half(inner, offsets))


def with_ferro_ep(
    buffer: ferro_ep.Buffer, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    rows, plan = buffer.dispatch(x, ids, weights)
    inner = experts.first_half(rows, plan.offsets)
    with buffer.shared_memory():
        rows = experts.second_half(inner, plan.offsets)
    return buffer.combine(rows, plan)


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, received: list[int], sent: list[int]) -> Tensor:
        ctx.splits = (sent, received)
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return AllToAll.apply(grad, *ctx.splits), None, None


def with_all_to_all(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    ranks, slots = dist.get_world_size(), ids.flatten().argsort(stable=True)
    sent = ids.flatten().bincount(minlength=ranks * experts.count).view(ranks, -1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    local_ids = torch.arange(experts.count, device=x.device).repeat(ranks)
    local_ids = local_ids.repeat_interleave(received.flatten())
    splits, tokens = (received.sum(1).tolist(), sent.sum(1).tolist()), slots // ids.shape[1]
    rows = AllToAll.apply(x.index_select(0, tokens), *splits)
    row_weights = AllToAll.apply(weights.flatten()[slots], *splits)
    rows = experts.on_unsorted(rows, local_ids[:, None], row_weights, received.sum(0).cpu())
    return torch.zeros_like(x).index_add_(0, tokens, AllToAll.apply(rows, *reversed(splits)))


class DeepEpDispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, buffer: Any, experts: int, x: Tensor, ids: Tensor, weights: Tensor
    ) -> tuple[Any, ...]:
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
        rows, ids, weights, counts, handle, _ = buffer.dispatch(
            x, None, per_rank, None, in_rank, per_expert, ids, weights
        )
        ctx.buffer, ctx.handle = buffer, handle
        return rows, ids, weights, torch.tensor(counts), handle

    @staticmethod
    def backward(ctx: Any, rows: Tensor, _: None, weights: Tensor, *rest: None) -> tuple[Any, ...]:
        x, weights, _ = ctx.buffer.combine(rows.contiguous(), ctx.handle, weights.contiguous())
        return None, None, x, None, weights


class DeepEpCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Any, handle: Any, rows: Tensor) -> Tensor:
        ctx.buffer, ctx.handle = buffer, handle
        return buffer.combine(rows, handle)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.buffer.dispatch(grad.contiguous(), ctx.handle)[0]


def with_deep_ep(buffer: Any, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    total = experts.count * dist.get_world_size()
    *received, handle = DeepEpDispatch.apply(buffer, total, x, ids, weights)
    return DeepEpCombine.apply(buffer, handle, experts.on_unsorted(*received))


def median_ms(step: Callable[[], object], device: torch.device, rounds: int) -> float:
    times = torch.zeros(rounds, dtype=torch.float64)
    for index in range(rounds):
        torch.get_device_module(device).synchronize()
        dist.barrier()
        started = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        times[index] = time.perf_counter() - started
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return 1e3 * statistics.median(times.tolist())


def compare(
    layers: dict[str, Layer], experts: Experts, options: argparse.Namespace, device: torch.device
) -> None:
    x = torch.randn(options.tokens, options.hidden, device=device).bfloat16().requires_grad_()
    weights, ids = torch.rand(options.tokens, options.experts, device=device).topk(options.topk)
    leaves = (x, weights.requires_grad_(), experts.gate_up, experts.down)

    def step(layer: Layer) -> tuple[Tensor, ...]:
        out = layer(x, ids, weights)
        return out.detach(), *torch.autograd.grad(out, leaves, x.detach())

    wanted = step(layers["ferro_ep"])
    for name, layer in layers.items():
        pairs = zip(step(layer), wanted, strict=True)
        error = max(float((a - b).float().norm() / b.float().norm()) for a, b in pairs)
        if not error < 4 * torch.finfo(torch.bfloat16).eps:
            raise SystemExit(f"{name} differs from ferro_ep by {error:.1e} of the norm")
        ms = median_ms(partial(step, layer), device, options.rounds)
        if dist.get_rank() == 0:
            shape = {**vars(options), "ranks": dist.get_world_size(), "device": device.type}
            print(json.dumps({"layer": name, "ms": round(ms, 2), **shape}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"tokens": 4096, "hidden": 7168, "width": 2048, "experts": 64, "topk": 8}
    for name, default in {**sizes, "sms": 16, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    gpus, device = torch.cuda.device_count(), torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    backend = "nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    dist.init_process_group("cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo")
    torch.manual_seed(dist.get_rank())

    experts = Experts(options, device)
    limits = {name: getattr(options, name) for name in ("hidden", "topk", "experts", "sms")}
    with ferro_ep.Buffer(max_tokens=options.tokens, **limits) as buffer:
        layers = {"ferro_ep": partial(with_ferro_ep, buffer, experts)}
        names = ["ferro_ep.deep_ep"]
        if gpus and importlib.util.find_spec("deep_ep"):
            names.append("deep_ep")
        # With the alias installed, both names are one module.
        for module in dict.fromkeys(map(importlib.import_module, names)):
            module.Buffer.set_num_sms(options.sms)
            staging = options.tokens * options.hidden * 4 * dist.get_world_size()
            rival = module.Buffer(dist.group.WORLD, min(max(staging, 1 << 29), 2 * 10**9))
            layers[f"{module.__name__} and permutes"] = partial(with_deep_ep, rival, experts)
        layers[f"all_to_all_single ({backend})"] = partial(with_all_to_all, experts)
        compare(layers, experts, options, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

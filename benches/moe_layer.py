"""Times a whole MoE layer, forward and backward, with each way of moving its tokens.

    torchrun --standalone --nproc-per-node 8 benches/moe_layer.py

It prints a JSON line for each routing and way: the median over rounds of the slowest rank's time.
All ways must agree on the output and the gradients before they are timed. Two move no token:
"ideal" is the experts alone on an even share of the rows, and "experts" on the routing's rows.

Ranks that share a GPU need scripts/with-mps, and all_to_all_single then runs on gloo, not NCCL.
CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=13 holds each of 8 to its own SMs, as a GPU of its own would.
"""

import argparse
import importlib
import importlib.util
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

import ferro_ep
from ferro_ep.nn import ExpertParallel

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]

SIZES = {
    "tokens": 4096,
    "hidden": 7168,
    "width": 2048,
    "experts": 64,
    "topk": 8,
    "sms": 16,
    "rounds": 7,
}
WAYS = ("ideal", "experts", "buffer", "nn", "deep_ep", "all_to_all")
# Under skew, one rank holds several times the evenly routed rows, in each of four tensors.
HEAP_OUTPUTS = 10
TIMED_STEPS = 2


class Experts:
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self.count, hidden = options.experts // dist.get_world_size(), options.hidden
        self.gate_up, self.down = (
            (torch.randn(self.count, outputs, inputs, device=device) / inputs**0.5)
            .bfloat16()
            .requires_grad_()
            for inputs, outputs in ((hidden, 2 * options.width), (options.width, hidden))
        )

    def first_half(self, rows: Tensor, offsets: Tensor) -> Tensor:
        gate, up = functional.grouped_mm(rows, self.gate_up.mT, offs=offsets).chunk(2, 1)
        return functional.silu(gate) * up

    def second_half(self, rows: Tensor, offsets: Tensor) -> Tensor:
        return functional.grouped_mm(rows, self.down.mT, offs=offsets)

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


def with_nn(
    parallel: ExpertParallel, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    return parallel(x, ids, weights, experts.gate_up, experts.down)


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
        dist.barrier()
        # This one lines the ranks up, and lets the host get ahead of the GPU.
        step()
        if device.type == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
        started = time.perf_counter()
        for _ in range(TIMED_STEPS):
            step()
        if device.type == "cuda":
            end.record()
            end.synchronize()
            times[index] = start.elapsed_time(end)
        else:
            times[index] = 1e3 * (time.perf_counter() - started)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return statistics.median(times.tolist()) / TIMED_STEPS


class Batch:
    """One rank's tokens under one routing."""

    def __init__(self, routing: str, experts: Experts, options: argparse.Namespace) -> None:
        self.routing, self.experts, self.options = Path(routing).stem, experts, options
        self.device, tokens = experts.down.device, options.tokens
        self.x = torch.randn(tokens, options.hidden, device=self.device).bfloat16().requires_grad_()
        scores = torch.rand(tokens, options.experts, device=self.device)
        self.weights, self.ids = scores.topk(options.topk)
        self.weights.requires_grad_()
        if routing != "uniform":
            recorded = np.load(routing)
            own = recorded[dist.get_rank() % len(recorded)]
            if own.shape[1] != options.topk or recorded.max() >= options.experts:
                raise SystemExit(
                    f"{routing} needs --topk {own.shape[1]}, and --experts over {recorded.max()}"
                )
            self.ids = torch.from_numpy(np.resize(own, self.ids.shape)).to(self.ids)
        self.wanted: tuple[Tensor, ...] | None = None

    def time_experts(self, name: str) -> None:
        experts, ranks = self.experts, dist.get_world_size()
        counts = self.ids.flatten().bincount(minlength=ranks * experts.count).cpu()
        dist.all_reduce(counts)
        if name == "ideal":
            counts.fill_(counts.sum() // len(counts))
        offsets = counts.view(ranks, -1)[dist.get_rank()].cumsum(0).to(self.device, torch.int32)
        rows = self.x.new_empty(int(offsets[-1]), self.x.shape[1]).normal_().requires_grad_()

        def step() -> None:
            out = experts.second_half(experts.first_half(rows, offsets), offsets)
            torch.autograd.grad(out, (rows, experts.gate_up, experts.down), rows.detach())

        self.report(name, step)

    def step(self, layer: Layer) -> tuple[Tensor, ...]:
        out = layer(self.x, self.ids, self.weights)
        leaves = (self.x, self.weights, self.experts.gate_up, self.experts.down)
        return out.detach(), *torch.autograd.grad(out, leaves, self.x.detach())

    def time_layer(self, name: str, layer: Layer) -> None:
        found = self.step(layer)
        if name.startswith("ferro_ep.nn"):
            # It averages the experts' gradients over the ranks.
            found = *found[:3], *(grad * dist.get_world_size() for grad in found[3:])
        self.wanted = self.wanted or found
        for ours, theirs in zip(found, self.wanted, strict=True):
            error, norm = (ours - theirs).float().norm(), theirs.float().norm()
            if not error <= 4 * torch.finfo(torch.bfloat16).eps * norm:
                raise SystemExit(f"{name} differs from the first by {error / norm:.1e} of the norm")
        self.report(name, partial(self.step, layer))

    def report(self, name: str, step: Callable[[], object]) -> None:
        ms = median_ms(step, self.device, self.options.rounds)
        if dist.get_rank() == 0:
            shape = {size: getattr(self.options, size) for size in SIZES}
            shape |= {"ranks": dist.get_world_size(), "device": self.device.type}
            line = {"layer": name, "routing": self.routing, "ms": round(ms, 2), **shape}
            print(json.dumps(line), flush=True)


def layers(experts: Experts, options: argparse.Namespace) -> Iterator[tuple[str, Layer]]:
    """Each way that moves tokens. Ours are closed before the next is made, to save memory."""
    limits = {name: getattr(options, name) for name in ("hidden", "topk", "experts", "sms")}
    row_bytes = 2 * options.hidden
    limits["heap_bytes"] = HEAP_OUTPUTS * options.tokens * options.topk * row_bytes
    if "buffer" in options.ways:
        with ferro_ep.Buffer(max_tokens=options.tokens, **limits) as buffer:
            yield "ferro_ep", partial(with_ferro_ep, buffer, experts)
    for replicas in options.replicas if "nn" in options.ways else ():
        torch.cuda.empty_cache()
        with ExpertParallel(max_tokens=options.tokens, replicas=replicas, **limits) as parallel:
            yield f"ferro_ep.nn (replicas: {replicas})", partial(with_nn, parallel, experts)
    torch.cuda.empty_cache()
    if "deep_ep" in options.ways:
        names = ["ferro_ep.deep_ep"]
        if experts.down.is_cuda and importlib.util.find_spec("deep_ep"):
            names.append("deep_ep")
        # With the alias installed, both names are one module.
        for module in dict.fromkeys(map(importlib.import_module, names)):
            module.Buffer.set_num_sms(options.sms)
            staging = 2 * options.tokens * row_bytes * dist.get_world_size()
            rival = module.Buffer(dist.group.WORLD, min(max(staging, 1 << 29), 2 * 10**9))
            yield f"{module.__name__} and permutes", partial(with_deep_ep, rival, experts)
    if "all_to_all" in options.ways:
        backend = "nccl" if "nccl" in dist.get_backend() else "gloo"
        yield f"all_to_all_single ({backend})", partial(with_all_to_all, experts)


def parse_options() -> argparse.Namespace:
    def spares(text: str) -> int | str:
        return text if text == "exact" else int(text)

    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    for name, default in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=" ")
    several = partial(parser.add_argument, nargs="+")
    several("--ways", choices=WAYS, default=WAYS, help=" ")
    several("--replicas", type=spares, default=[0, 2, "exact"], help="for nn: spares, or exact")
    several(
        "--routing",
        default=["uniform"],
        help="uniform, or a [ranks, tokens, topk] .npy of expert ids, which is repeated as needed",
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    gpus, device = torch.cuda.device_count(), torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    has_own_gpu = gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_own_gpu else "gloo")
    torch.manual_seed(dist.get_rank())

    experts = Experts(options, device)
    batches = [Batch(routing, experts, options) for routing in options.routing]
    for batch in batches:
        for name in ("ideal", "experts"):
            if name in options.ways:
                batch.time_experts(name)
    torch.cuda.empty_cache()
    for name, layer in layers(experts, options):
        for batch in batches:
            batch.time_layer(name, layer)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Times a decode layer's dispatch and combine through the drop-in, as each server calls it.

    scripts/with-mps torchrun --standalone --nproc-per-node 4 benches/dropin_decode.py

It prints a JSON line for each way: the slowest rank's time in a CUDA graph, as the median of the
rounds, and its ratio to the low-latency mode's. Dispatch sends FP8, and combine BF16.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from ferro_ep import deep_ep

HIDDEN, TOPK, EXPERTS = 7168, 8, 128
LAYERS, REPLAYS, ROUNDS = 20, 20, 5

Layer = Callable[[], Tensor]


class Batch:
    def __init__(self, tokens: int) -> None:
        self.x = torch.randn(tokens, HIDDEN, device="cuda").bfloat16()
        self.fp8 = self.x.to(torch.float8_e4m3fn), torch.ones(tokens, HIDDEN // 128, device="cuda")
        self.weights, self.ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOPK)


def results_like(rows: Tensor) -> Tensor:
    """Stands for the experts' output."""
    return torch.randn(rows.shape, dtype=torch.bfloat16, device=rows.device)


def low_latency(batch: Batch, limit: int) -> tuple[deep_ep.Buffer, Layer]:
    buffer = deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True)
    results: list[Tensor] = []

    def layer() -> Tensor:
        (rows, _), _, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids, limit, EXPERTS)
        results[:] = results or [results_like(rows)]
        return buffer.low_latency_combine(results[0], batch.ids, batch.weights, handle)[0]

    return buffer, layer


def v2(batch: Batch, limit: int, table: str, **options: int) -> tuple[deep_ep.ElasticBuffer, Layer]:
    """`table` is the one of the handle that the server reads."""
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, 0, 0, limit, HIDDEN, TOPK)
    results: list[Tensor] = []

    def layer() -> Tensor:
        (rows, _), _, _, handle, _ = buffer.dispatch(
            batch.fp8, batch.ids, batch.weights, None, EXPERTS, do_cpu_sync=False, **options
        )
        getattr(handle, table)
        results[:] = results or [results_like(rows)]
        return buffer.combine(results[0], handle)[0]

    return buffer, layer


def vllm(batch: Batch, limit: int) -> tuple[deep_ep.ElasticBuffer, Layer]:
    power_of_two = 1 << (len(batch.x) - 1).bit_length()
    table = "psum_num_recv_tokens_per_scaleup_rank"
    return v2(batch, limit, table, num_max_tokens_per_rank=power_of_two)


def sglang(batch: Batch, limit: int) -> tuple[deep_ep.ElasticBuffer, Layer]:
    return v2(batch, limit, "psum_num_recv_tokens_per_expert", do_expand=True, expert_alignment=128)


def layer_us(layer: Layer) -> float:
    eager = layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(LAYERS):
            replayed = layer()
    rounds = []
    for _ in range(ROUNDS):
        graph.replay()
        torch.cuda.synchronize()
        dist.barrier()
        started = time.perf_counter()
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda.synchronize()
        seconds = torch.tensor(time.perf_counter() - started)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        rounds.append(1e6 * seconds.item() / (REPLAYS * LAYERS))
    if not torch.equal(replayed, eager):
        raise SystemExit("a replay differs from the eager call")
    return statistics.median(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16, choices=range(1, 129), metavar="1..128")
    tokens = parser.parse_args().tokens
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU, since it times CUDA graphs")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    batch, times = Batch(tokens), []
    for way, limit in ((low_latency, 128), (vllm, 8192), (sglang, 128), (sglang, 1024)):
        buffer, layer = way(batch, limit)
        times.append(us := layer_us(layer))
        buffer.destroy()
        if dist.get_rank() == 0:
            row = {"way": way.__name__, "limit": limit, "tokens": tokens, "us": round(us, 1)}
            print(json.dumps(row | {"of_low_latency": round(us / times[0], 2)}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

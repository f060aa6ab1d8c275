"""Times how long the host takes to enqueue each call, on one GPU and one rank.

    python benches/host_time.py

It prints a JSON line for each: the median over the rounds of the mean of 100 calls.
"""

import json
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import ferro_ep

TOKENS, HIDDEN, TOPK, EXPERTS = 16, 7168, 8, 32
CALLS, ROUNDS = 100, 15


def host_us(call: Callable[[], object]) -> float:
    rounds = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(CALLS):
            call()
        rounds.append((time.perf_counter() - started) / CALLS)
    return 1e6 * statistics.median(rounds)


def measure(mode: str, autograd: bool) -> dict[str, float]:
    x = torch.randn(TOKENS, HIDDEN, device="cuda").bfloat16().requires_grad_(autograd)
    weights, ids = torch.rand(TOKENS, EXPERTS, device="cuda").topk(TOPK)
    limits = {"max_tokens": TOKENS, "hidden": HIDDEN, "topk": TOPK, "experts": EXPERTS}
    with ferro_ep.Buffer(mode=mode, max_rows=TOKENS * TOPK * 2, **limits) as buffer:
        rows, plan = buffer.dispatch(x, ids, weights)
        times = {
            "dispatch": host_us(lambda: buffer.dispatch(x, ids, weights)),
            "combine": host_us(lambda: buffer.combine(rows, plan)),
        }
        if not autograd:
            times["dispatch_fp8"] = host_us(lambda: buffer.dispatch_fp8(x, ids, weights))
        return times


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU: on the CPU a call does all its work before it returns")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    scale = torch.ones(8, device="cuda")
    print(json.dumps({"call": "torch.add, for scale", "us": round(host_us(lambda: scale + 1), 1)}))
    for mode in ("latency", "throughput"):
        for autograd in (False, True):
            for call, us in measure(mode, autograd).items():
                row = {"call": call, "mode": mode, "autograd": autograd, "us": round(us, 1)}
                print(json.dumps(row))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

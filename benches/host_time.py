"""Times how long the host takes to enqueue each call, on one GPU and one rank.

    python benches/host_time.py

It prints a JSON line for each: the median over the rounds of the mean of 100 calls, in
microseconds (`us`) and as a multiple of `torch.add`'s time (`adds`).
"""

import json
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import ferro_ep

TOKENS, HIDDEN, TOPK, EXPERTS = 16, 7168, 8, 32
CALLS, ROUNDS = 100, 31


def mean_us(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - started) / CALLS


def beside_add(call: Callable[[], object]) -> dict[str, float]:
    """A host's speed drifts, so each round times `torch.add` right before the call."""
    small = torch.ones(8, device="cuda")
    rounds = [(mean_us(lambda: small + 1), mean_us(call)) for _ in range(ROUNDS)]
    return {
        "us": round(statistics.median(us for _, us in rounds), 1),
        "add_us": round(statistics.median(add for add, _ in rounds), 1),
        "adds": round(statistics.median(us / add for add, us in rounds), 2),
    }


def measure(mode: str, autograd: bool) -> dict[str, dict[str, float]]:
    x = torch.randn(TOKENS, HIDDEN, device="cuda").bfloat16().requires_grad_(autograd)
    weights, ids = torch.rand(TOKENS, EXPERTS, device="cuda").topk(TOPK)
    limits = {"max_tokens": TOKENS, "hidden": HIDDEN, "topk": TOPK, "experts": EXPERTS}
    with ferro_ep.Buffer(mode=mode, max_rows=TOKENS * TOPK * 2, **limits) as buffer:
        rows, plan = buffer.dispatch(x, ids, weights)
        times = {
            "dispatch": beside_add(lambda: buffer.dispatch(x, ids, weights)),
            "combine": beside_add(lambda: buffer.combine(rows, plan)),
        }
        if not autograd:
            times["dispatch_fp8"] = beside_add(lambda: buffer.dispatch_fp8(x, ids, weights))
        return times


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU: on the CPU a call does all its work before it returns")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for mode in ("latency", "throughput"):
        for autograd in (False, True):
            for call, times in measure(mode, autograd).items():
                print(json.dumps({"call": call, "mode": mode, "autograd": autograd, **times}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

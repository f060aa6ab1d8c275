"""A decode loop that loses a rank and takes a new one, with a GPU or without.

    python examples/replace_rank.py

On a GPU the survivors keep replaying the graph that they captured before the loss.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

import ferro_ep

RANKS, EXPERTS, TOPK, TOKENS, HIDDEN = 4, 16, 4, 8, 1024
STEPS, LOST_RANK, FATAL_STEP = 10, 2, 5
DEADLINE_SECONDS = 5.0


def new_group(folder: str, generation: int, rank: int) -> dist.ProcessGroup:
    """A process group does not survive a loss, so each generation of ranks makes its own."""
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/{generation}", world_size=RANKS, rank=rank)
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def layer(buffer: ferro_ep.Buffer, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Expert `e` multiplies its rows by `e + 1`."""
    rows, plan = buffer.dispatch(x, ids, weights)
    return buffer.combine(rows * (plan.row_experts() + buffer.local_experts.start + 1), plan)


def as_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


def serve(folder: str, rank: int, is_newcomer: bool) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    x = torch.zeros(TOKENS, HIDDEN, device=device)
    ids = torch.zeros(TOKENS, TOPK, dtype=torch.int64, device=device)
    weights = torch.zeros(TOKENS, TOPK, device=device)
    buffer = ferro_ep.Buffer(
        new_group(folder, int(is_newcomer), rank),
        max_tokens=TOKENS,
        hidden=HIDDEN * 2,  # float32 sums need twice the room in the low-latency protocol
        topk=TOPK,
        experts=EXPERTS,
        max_rows=RANKS * TOKENS * TOPK,
        timeout=DEADLINE_SECONDS,
        join=(rank, RANKS) if is_newcomer else None,
    )

    def decode() -> Tensor:
        return layer(buffer, x, ids, weights)

    run = as_graph(decode) if device.type == "cuda" else decode
    dist.barrier()
    step = FATAL_STEP if is_newcomer else 0
    while step < STEPS:
        if (rank, step, is_newcomer) == (LOST_RANK, FATAL_STEP, False):
            os._exit(1)
        x.normal_()
        torch.topk(torch.rand(TOKENS, EXPERTS, device=device), TOPK, out=(weights, ids))
        try:
            out = run()
            buffer.synchronize()
        except ferro_ep.RankTimeoutError as error:
            print(f"rank {rank}, step {step}: {error}", flush=True)
            buffer.regroup(new_group(folder, 1, rank), dead=[LOST_RANK])
            dist.barrier()
            continue
        torch.testing.assert_close(out, x * (weights * (ids + 1)).sum(1, keepdim=True))
        step += 1
    buffer.close()
    dist.destroy_process_group()


def main() -> None:
    """The supervisor, which starts a new process when one ends early."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=serve, args=(folder, it, False)) for it in range(RANKS)]
        for process in ranks:
            process.start()
        ranks[LOST_RANK].join()
        ranks[LOST_RANK] = context.Process(target=serve, args=(folder, LOST_RANK, True))
        ranks[LOST_RANK].start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("a rank has failed")
    print(f"all {STEPS} steps were right, and rank {LOST_RANK} was replaced in step {FATAL_STEP}")


if __name__ == "__main__":
    main()

"""What the tests of the trainers share: a dense layer to compare with, and graph replay."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ranks import RANKS, Rank

EXPERTS, TOPK, HIDDEN, WIDTH, TOKENS = 12, 3, 128, 64, 64
LOCAL = EXPERTS // RANKS


def noise(rank: Rank, seed: int, *shape: int, scale: float = 1) -> Tensor:
    """bfloat16, and the same on all ranks."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale
    return values.to(rank.device, torch.bfloat16)


def expert_weights(rank: Rank) -> tuple[Tensor, Tensor]:
    """The gate and up projections of all experts, and their down projections."""
    return (
        noise(rank, 1, EXPERTS, 2 * WIDTH, HIDDEN, scale=HIDDEN**-0.5),
        noise(rank, 2, EXPERTS, HIDDEN, WIDTH, scale=WIDTH**-0.5),
    )


def own_experts(rank: Rank, weights: Tensor) -> Tensor:
    return weights[rank.index * LOCAL : (rank.index + 1) * LOCAL]


def dense_step(
    rank: Rank, x: Tensor, probs_of: Callable[[Tensor], Tensor], grad: Tensor
) -> list[Tensor]:
    """Runs every expert on this rank's tokens in float32, and weights them by `probs_of(x)`.

    Returns the output, and the gradients of `x` and of this rank's experts' two weights.
    """
    x, up, down = (t.detach().float().requires_grad_() for t in (x, *expert_weights(rank)))
    gate, linear = torch.einsum("th,efh->tef", x, up).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * linear
    out = torch.einsum("tef,ehf,te->th", hidden, down, probs_of(x))
    out.backward(grad.float())
    sums = [up.grad.cpu(), down.grad.cpu()]
    for gradient in sums:
        dist.all_reduce(gradient)
    return [out, x.grad, *(own_experts(rank, gradient) for gradient in sums)]


def within_budget(routing_map: Tensor, rows: int, alignment: int = 1) -> Tensor:
    """This rank's map, without the slots that lie past the first `rows` rows of their receiver."""
    maps = [torch.empty_like(routing_map, device="cpu") for _ in range(RANKS)]
    dist.all_gather(maps, routing_map.cpu())
    whole, row = torch.cat(maps), 0
    for expert in range(EXPERTS):
        row = row + -row % alignment if expert % LOCAL else 0
        tokens = whole[:, expert].nonzero()[:, 0]
        whole[tokens[max(rows - row, 0) :], expert] = False
        row += len(tokens)
    return whole.chunk(RANKS)[dist.get_rank()].to(routing_map.device)


def assert_close(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
    """Each row within the rounding of bfloat16, so that one lost slot shows."""
    for index, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        ours, theirs = ours.detach().float().cpu().reshape(theirs.shape), theirs.detach().cpu()
        size = theirs.norm(dim=-1)
        errors = (ours - theirs).norm(dim=-1) / (size + 0.1 * size.mean())
        assert errors.max() < 0.03, f"tensor {index} is off by {errors.max()}"


def replayed(step: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    """Captures a step after one run of it. The result replays it, and returns its outputs."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        outputs = step()

    def replay() -> list[Tensor]:
        graph.replay()
        return outputs

    return replay

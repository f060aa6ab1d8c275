"""Trains a small MoE with its experts spread over the ranks, beside the same model in one process.

    torchrun --standalone --nproc-per-node 4 examples/train_moe.py

It uses the GPUs if there are any, and fails if a loss or a gradient differs.
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import ferro_ep

TOKENS, HIDDEN, WIDTH, EXPERTS, TOPK, LAYERS = 128, 64, 128, 16, 2, 2
TOLERANCE = {"rtol": 1e-4, "atol": 1e-6}


class Experts(nn.Module):
    """All experts in one process."""

    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / HIDDEN**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / WIDTH**0.5)

    def forward(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        every = functional.silu(x @ self.up) @ self.down
        chosen = every[topk_idx, torch.arange(len(x), device=x.device)[:, None]]
        return (chosen * topk_weights[..., None]).sum(1)


class ParallelExperts(nn.Module):
    """This rank's share of the experts."""

    def __init__(self, whole: Experts, buffer: ferro_ep.Buffer) -> None:
        super().__init__()
        self.buffer = buffer
        self.up = nn.Parameter(whole.up.detach()[buffer.local_experts])
        self.down = nn.Parameter(whole.down.detach()[buffer.local_experts])

    def forward(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        rows, plan = self.buffer.dispatch(x, topk_idx, topk_weights)
        rows = functional.silu(torch._grouped_mm(rows, self.up, offs=plan.offsets))
        with self.buffer.shared_memory():
            rows = torch._grouped_mm(rows, self.down, offs=plan.offsets)
        return self.buffer.combine(rows, plan)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(HIDDEN, EXPERTS, bias=False), Experts()

    def forward(self, x: Tensor) -> Tensor:
        topk_weights, topk_idx = self.router(x).softmax(1).topk(TOPK)
        return x + self.experts(x, topk_idx, topk_weights)


def train(buffer: ferro_ep.Buffer, steps: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # The same seed gives every rank the same model and all ranks' data.
    torch.manual_seed(0)
    reference = nn.Sequential(*(Layer() for _ in range(LAYERS))).to(buffer.device)
    model = copy.deepcopy(reference)
    for layer in model:
        layer.experts = ParallelExperts(layer.experts, buffer)
    optimizer = torch.optim.SGD([*model.parameters(), *reference.parameters()], lr=10)

    for step in range(steps):
        x = torch.randn(ranks, TOKENS, HIDDEN).to(buffer.device)
        target = x + x.roll(1, 2).tanh()
        optimizer.zero_grad()
        loss = functional.mse_loss(model(x[rank]), target[rank]) / ranks
        loss.backward()
        # Every rank has the routers, and only its owner has an expert.
        loss = loss.detach()
        for partial in (loss, *(layer.router.weight.grad for layer in model)):
            dist.all_reduce(partial)

        wanted = functional.mse_loss(reference(x.flatten(0, 1)), target.flatten(0, 1))
        wanted.backward()
        torch.testing.assert_close(loss, wanted, **TOLERANCE)
        for name, parameter in model.named_parameters():
            whole = reference.get_parameter(name).grad
            share = whole[buffer.local_experts] if ".experts." in name else whole
            torch.testing.assert_close(parameter.grad, share, **TOLERANCE)
        optimizer.step()
        if rank == 0:
            print(f"step {step:2}: loss {loss:.6f}, in one process {wanted:.6f}")
    if rank == 0:
        print(f"all losses and gradients match, on {ranks} ranks ({buffer.device.type})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", choices=("cpu", "cuda"))
    options = parser.parse_args()
    if options.device != "cpu" and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # Unlike NCCL, gloo lets ranks share a GPU. It carries no token.
    dist.init_process_group("gloo")
    limits = {"max_tokens": TOKENS, "hidden": HIDDEN, "topk": TOPK, "experts": EXPERTS}
    with ferro_ep.Buffer(device=options.device, mode="throughput", **limits) as buffer:
        train(buffer, options.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

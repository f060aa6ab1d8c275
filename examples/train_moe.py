"""Trains a small MoE with its experts spread over the ranks, beside the same model in one process.

    torchrun --standalone --nproc-per-node 4 examples/train_moe.py [--replicas N|exact]

It uses the GPUs if there are any, and fails if a loss or a gradient differs.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from ferro_ep.nn import ExpertParallel

TOKENS, HIDDEN, WIDTH, EXPERTS, TOPK, LAYERS = 128, 64, 128, 16, 2, 2
TOLERANCE = {"rtol": 1e-4, "atol": 1e-6}


class Layer(nn.Module):
    """Without `parallel`, it holds and runs all experts itself."""

    def __init__(self, parallel: ExpertParallel | None) -> None:
        super().__init__()
        self.parallel, self.router = parallel, nn.Linear(HIDDEN, EXPERTS, bias=False)
        parameter = nn.Parameter if parallel is None else parallel.shard
        self.up = parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / HIDDEN**0.5)
        self.down = parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5)

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.router(x).softmax(1).topk(TOPK)
        if self.parallel is not None:
            return x + self.parallel(
                x, ids, weights, self.up, self.down, activation=functional.silu
            )
        every = functional.silu(x @ self.up.mT) @ self.down.mT
        chosen = every[ids, torch.arange(len(x), device=x.device)[:, None]]
        return x + (chosen * weights[..., None]).sum(1)


def new_model(parallel: ExpertParallel | None, device: torch.device) -> nn.Module:
    # The same seed gives every rank the same model, and then all ranks' data.
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(parallel) for _ in range(LAYERS))).to(device)


def train(parallel: ExpertParallel, steps: int) -> None:
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), parallel.buffer.device
    reference, model = new_model(None, device), new_model(parallel, device)
    wrapped = DistributedDataParallel(parallel.exclude_from_ddp(model))
    # One group cannot hold both DTensors and plain tensors.
    experts = parallel.expert_parameters(model)
    others = [*(layer.router.weight for layer in model), *reference.parameters()]
    optimizer = torch.optim.SGD([{"params": experts}, {"params": others}], lr=10)

    for step in range(steps):
        x = torch.randn(ranks, TOKENS, HIDDEN).to(device)
        target = x + x.roll(1, 2).tanh()
        optimizer.zero_grad()
        loss = functional.mse_loss(wrapped(x[rank]), target[rank])
        loss.backward()
        parallel.buffer.poll()

        loss = loss.detach() / ranks
        dist.all_reduce(loss)
        wanted = functional.mse_loss(reference(x.flatten(0, 1)), target.flatten(0, 1))
        wanted.backward()
        torch.testing.assert_close(loss, wanted, **TOLERANCE)
        for name, parameter in model.named_parameters():
            found, whole = parameter.grad, reference.get_parameter(name).grad
            if isinstance(found, DTensor):
                found, whole = found.to_local(), whole.chunk(ranks)[rank]
            torch.testing.assert_close(found, whole, **TOLERANCE)
        optimizer.step()
        if rank == 0:
            print(f"step {step:2}: loss {loss:.6f}, in one process {wanted:.6f}")
    if rank == 0:
        print(f"all losses and gradients match, on {ranks} ranks ({device.type})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", choices=("cpu", "cuda"))
    parser.add_argument("--replicas", default="2", help="spares on each rank, or exact")
    options = parser.parse_args()
    if options.device != "cpu" and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # Unlike NCCL, gloo lets ranks share a GPU. It carries no token.
    dist.init_process_group("gloo")
    limits = {"max_tokens": TOKENS, "hidden": HIDDEN, "topk": TOPK, "experts": EXPERTS}
    replicas = "exact" if options.replicas == "exact" else int(options.replicas)
    with ExpertParallel(
        replicas=replicas, device=options.device, mode="throughput", **limits
    ) as parallel:
        train(parallel, options.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

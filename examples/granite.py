"""Runs IBM's Granite MoE with its experts spread over the ranks, and checks its logits.

    pip install transformers
    torchrun --standalone --nproc-per-node 4 examples/granite.py

Each rank takes a prompt of its own. Rank 0 then runs them all through the unsharded model.
The default model is a download of 2.7 GB, and four ranks need about 14 GB of memory.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import ferro_ep

PROMPTS = (
    "The capital of France is",
    "Water is made of hydrogen and",
    "The first three prime numbers are two, three and",
    "def add(a, b):\n    return a +",
)
# In float32 the two differ only by the order of their sums.
TOLERANCE = {"rtol": 1e-3, "atol": 1e-3}


class ParallelExperts(nn.Module):
    """Stands in for `GraniteMoeExperts`, with this rank's share of its weights."""

    def __init__(self, whole: nn.Module, buffer: ferro_ep.Buffer) -> None:
        super().__init__()
        self.buffer, self.activation = buffer, whole.act_fn
        self.gate_up = nn.Parameter(whole.gate_up_proj[buffer.local_experts])
        self.down = nn.Parameter(whole.down_proj[buffer.local_experts])

    def forward(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        rows, plan = self.buffer.dispatch(x, topk_idx, topk_weights.float())
        gate, up = torch._grouped_mm(rows, self.gate_up.mT, offs=plan.offsets).chunk(2, 1)
        rows = torch._grouped_mm(self.activation(gate) * up, self.down.mT, offs=plan.offsets)
        return self.buffer.combine(rows, plan)


def sharded_logits(name: str, prompts: list[Tensor], device: torch.device) -> Tensor:
    model = AutoModelForCausalLM.from_pretrained(name)
    with ferro_ep.Buffer(
        max_tokens=max(prompt.numel() for prompt in prompts),
        hidden=model.config.hidden_size,
        topk=model.config.num_experts_per_tok,
        experts=model.config.num_local_experts,
        device=device,
    ) as buffer:
        for layer in model.model.layers:
            block = layer.block_sparse_moe
            block.experts = ParallelExperts(block.experts, buffer)
        model.to(device, torch.float32)
        dist.barrier()
        return model(prompts[dist.get_rank()].to(device)).logits.cpu()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    name = parser.parse_args().model
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [PROMPTS[index % len(PROMPTS)] for index in range(ranks)]
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    all_logits = [None] * ranks
    dist.all_gather_object(all_logits, sharded_logits(name, prompts, device))
    dist.destroy_process_group()
    if rank != 0:
        return

    whole = AutoModelForCausalLM.from_pretrained(name).to(device, torch.float32)
    for text, prompt, logits in zip(texts, prompts, all_logits, strict=True):
        wanted = whole(prompt.to(device)).logits.cpu()
        torch.testing.assert_close(logits, wanted, **TOLERANCE)
        word, difference = tokenizer.decode(logits[0, -1].argmax()), (logits - wanted).abs().max()
        print(f"{text!r} -> {word!r}; logits differ by at most {difference:.1e}")
    print(f"all logits match the unsharded model, on {ranks} ranks ({device.type})")


if __name__ == "__main__":
    main()

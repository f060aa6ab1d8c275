"""Runs IBM's Granite MoE through transformers on FerroEP, and checks its logits and gradients.

    pip install 'transformers>=5.27' accelerate
    torchrun --standalone --nproc-per-node 4 examples/granite.py [--replicas 2]

Each rank takes a prompt of its own. Rank 0 then runs them all through the unsharded model.
The default model is a download of 2.7 GB, and the run needs about 16 GB of memory.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import ferro_ep.transformers

PROMPTS = (
    "The capital of France is",
    "Water is made of hydrogen and",
    "The first three prime numbers are two, three and",
    "def add(a, b):\n    return a +",
)
# In float32 the two differ only by the order of their sums.
TOLERANCE = 1e-3


def load(name: str, **options: object) -> nn.Module:
    """Only the first layer is trained, to save memory. Its gradients pass through all others."""
    options |= {"dtype": torch.float32, "use_kernels": False}
    model = AutoModelForCausalLM.from_pretrained(name, **options)
    model.requires_grad_(False).model.layers[0].requires_grad_(True)
    return model


def run(model: nn.Module, prompt: Tensor) -> Tensor:
    """Returns the logits, and adds to the gradients."""
    prompt = prompt.to(model.device)
    result = model(prompt, labels=prompt)
    result.loss.backward()
    return result.logits.detach().cpu()


def check(what: str, found: Tensor, wanted: Tensor) -> float:
    error = float((found - wanted).norm() / wanted.norm())
    if not error < TOLERANCE:
        raise SystemExit(f"{what} differ from the unsharded model's by {error:.1e} of the norm")
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--replicas", type=int, default=0, help="spares on each rank")
    options = parser.parse_args()
    # Unlike NCCL, gloo lets ranks share a GPU. transformers takes the GPU from this variable.
    if gpus := torch.cuda.device_count():
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # The import has registered the defaults.
    ferro_ep.transformers.register(max_tokens=256, replicas=options.replicas)
    parallel = DistributedConfig(fsdp_size=ranks, ep_size=ranks, ep_implementation="ferro_ep")
    model = load(options.model, distributed_config=parallel)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = [PROMPTS[index % len(PROMPTS)] for index in range(ranks)]
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    logits = run(model, prompts[rank])
    trained = [(name, it) for name, it in model.named_parameters() if it.requires_grad]
    shards = {name: parameter.grad.to_local().cpu() for name, parameter in trained}
    results = [None] * ranks
    dist.gather_object((logits, shards), results if rank == 0 else None)
    ferro_ep.transformers.close()
    dist.destroy_process_group()
    if rank != 0:
        return

    device = model.device
    del model
    whole = load(options.model).to(device)
    for text, prompt, (logits, _) in zip(texts, prompts, results, strict=True):
        error = check("the logits", logits, run(whole, prompt))
        word = tokenizer.decode(logits[0, -1].argmax())
        print(f"{text!r} -> {word!r}; logits differ by {error:.1e} of the norm")
    for name in shards:
        found = torch.cat([theirs[name] for _, theirs in results])
        check(f"the gradients of {name}", found, whole.get_parameter(name).grad.cpu() / ranks)
    print(f"logits and gradients match the unsharded model, on {ranks} ranks ({device.type})")


if __name__ == "__main__":
    main()

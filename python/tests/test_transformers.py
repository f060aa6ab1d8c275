"""Tiny random models through `from_pretrained`, against their unsharded selves."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import ferro_ep
from ranks import collective
from test_nn import RANKS, assert_near, mean_over_ranks, ranks_by_device, whole  # noqa: F401

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers", minversion="5.27")
integration = pytest.importorskip("ferro_ep.transformers")

# Large weights, so that a wrong expert would show.
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "num_hidden_layers": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
}


@pytest.fixture(autouse=True)
def _on_the_device_that_transformers_takes(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("transformers puts its models on the GPU")


def gather_on_the_cpu(tensor, *arguments, gather=functional.all_gather_tensor, **options):
    """gloo's functional all-gather crashes on CUDA tensors, and NCCL needs a GPU for each rank."""
    return functional.wait_tensor(gather(tensor.cpu(), *arguments, **options)).to(tensor.device)


def load(rank, folder, kind, options, **layout):
    """The sharded model, and the whole one."""
    os.environ["LOCAL_RANK"] = str(rank.device.index or 0)
    if rank.device.type == "cuda":
        functional.all_gather_tensor = gather_on_the_cpu
    models = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    reference = models.from_config(transformers.AutoConfig.for_model(kind, **SIZES))
    for name, parameter in reference.named_parameters():
        if name.endswith("bias"):
            parameter.detach().normal_(std=0.3)
    reference.save_pretrained(folder)
    dist.barrier()
    config = transformers.distributed.DistributedConfig(ep_implementation="ferro_ep", **layout)
    options = {"distributed_config": config, "use_kernels": False, **options}
    return models.from_pretrained(folder, **options), reference


def prompt(index):
    return torch.randint(64, (1, 5 + 2 * index), generator=torch.Generator().manual_seed(index))


def loss_of(model, index, device="cpu"):
    tokens = prompt(index).to(device)
    return model(tokens, labels=tokens, use_cache=False).loss


@pytest.mark.parametrize(
    ("kind", "options", "settings", "layout"),
    [
        ("granitemoe", {}, {"replicas": "exact"}, {"fsdp_size": 4, "ep_size": 2}),
        (
            "mixtral",
            {},
            {"replicas": 1},
            {"fsdp_size": 2, "tp_size": 2, "ep_size": 4, "tp_plan": {}},
        ),
        ("gpt_oss", {}, {"max_rows": 80}, {"fsdp_size": 4, "ep_size": 4}),
        ("mixtral", {"experts_implementation": "eager"}, {}, {"fsdp_size": 4, "ep_size": 4}),
    ],
    ids=["experts-in-fsdp", "shared-batches", "biases", "own-forward"],
)
@collective
def test_training_matches_one_process(rank, tmp_path, kind, options, settings, layout):
    integration.register(max_tokens=16, sms=8, timeout=40, **settings)
    model, reference = load(rank, tmp_path, kind, options, **layout)
    model.train().activation_checkpointing_enable()
    batches = layout["fsdp_size"]
    loss = loss_of(model, rank.index * batches // RANKS, rank.device)
    loss.backward()
    (layer,) = integration._layers.values()
    rows = torch.tensor(float(sum(layer.buffer.counters().rows_by_expert)))
    integration.close()

    # Two slots of each token, in two layers, and again in the recomputation.
    assert mean_over_ranks(rows) * RANKS == 8 * sum(prompt(it).numel() for it in range(batches))
    wanted = sum(loss_of(reference, index) for index in range(batches)) / batches
    wanted.backward()
    assert_near(mean_over_ranks(loss), wanted.detach())
    for name, parameter in model.named_parameters():
        assert_near(whole(parameter.grad), reference.get_parameter(name).grad, 1e-4)


@pytest.mark.parametrize("kind", ["granitemoe", "gpt_oss"])
@collective
def test_generation_with_fewer_tokens_than_ranks(rank, tmp_path, kind):
    integration.register(max_tokens=2, sms=8, timeout=40)
    model, reference = load(rank, tmp_path, kind, {}, tp_size=RANKS, ep_size=RANKS, tp_plan={})
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    found = model.generate(prompt(0).to(rank.device), **options)
    assert found.tolist() == reference.eval().generate(prompt(0), **options).tolist()
    with pytest.raises(ferro_ep.InvalidArgumentError, match=r"register\(max_tokens"):
        loss_of(model, 4, rank.device)
    integration.close()


@collective
def test_experts_with_their_own_forward_pass_refuse_replicas(rank, tmp_path):
    integration.register(replicas=1)
    model, _ = load(rank, tmp_path, "gpt_oss", {}, tp_size=RANKS, ep_size=RANKS, tp_plan={})
    with pytest.raises(ferro_ep.UnsupportedError, match="replicas=0"):
        loss_of(model, 0, rank.device)

"""The examples and the benchmark under torchrun, and a job under mpirun.

Each checks its own results.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow

DEVICES = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def run(kind, *command):
    environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ}
    if kind == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


def torchrun(kind, ranks, program, *arguments):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    return run(
        kind, sys.executable, *launcher, f"--nproc-per-node={ranks}", ROOT / program, *arguments
    )


@DEVICES
def test_training_matches_one_process(kind):
    output = torchrun(kind, 4, "examples/train_moe.py")
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
    assert losses[-1] < 0.9 * losses[0]
    assert f"match, on 4 ranks ({kind})" in output


@DEVICES
def test_a_tiny_random_granite_matches_its_unsharded_self(kind, tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
    experts = {"num_local_experts": 8, "num_experts_per_tok": 3, "num_hidden_layers": 2}
    # Large weights, so that a wrong expert would show in the logits.
    config = transformers.GraniteMoeConfig(
        vocab_size=384, initializer_range=0.3, **sizes, **experts
    )
    torch.manual_seed(0)
    transformers.GraniteMoeForCausalLM(config).save_pretrained(tmp_path)
    tokenizers = pytest.importorskip("tokenizers")
    letters = tokenizers.models.BPE({chr(code): code for code in range(384)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.save_pretrained(tmp_path)
    output = torchrun(kind, 2, "examples/granite.py", "--model", tmp_path, "--replicas=1")
    assert f"match the unsharded model, on 2 ranks ({kind})" in output


@DEVICES
def test_the_layers_of_the_benchmark_agree(kind, tmp_path):
    sizes = ("--tokens=64", "--hidden=64", "--width=32", "--experts=32", "--rounds=1")
    skewed = np.arange(2 * 5 * 8).reshape(2, 5, 8) % 20
    np.save(tmp_path / "skewed.npy", skewed)
    routings = ("--routing", "uniform", tmp_path / "skewed.npy")
    lines = torchrun(kind, 2, "benches/moe_layer.py", *sizes, *routings).splitlines()
    results = [json.loads(line) for line in lines if line.startswith("{")]
    wanted = {
        "ideal",
        "experts",
        "ferro_ep",
        "ferro_ep.nn",
        "ferro_ep.deep_ep",
        "all_to_all_single",
    }
    for routing in ("uniform", "skewed"):
        assert wanted <= {it["layer"].split()[0] for it in results if it["routing"] == routing}


@DEVICES
@pytest.mark.skipif(not shutil.which("mpirun"), reason="there is no mpirun")
def test_an_mpi_communicator_serves_as_the_group(kind):
    pytest.importorskip("mpi4py")
    mpirun = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3")
    output = run(kind, *mpirun, sys.executable, "-m", "mpi4py", ROOT / "python/tests/mpi_job.py")
    assert f"every check passed on {kind}" in output


@DEVICES
def test_a_decode_loop_replaces_a_lost_rank(kind):
    output = run(kind, sys.executable, ROOT / "examples/replace_rank.py")
    assert output.count("step 5: ") == 3
    assert "all 10 steps were right" in output

"""How the drop-in's callers learn of a failure."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ferro_ep
from ferro_ep import deep_ep
from ranks import RANKS, collective
from reference import EXPERTS, LOCAL, MAX_TOKENS, Job


@pytest.fixture
def lose_a_rank_under_replay(tmp_path):
    def run(**settings):
        defaults = {"GLOO_SOCKET_IFNAME": "lo", "FERRO_EP_TIMEOUT": "2"}
        job = [sys.executable, Path(__file__).with_name("replay_job.py"), tmp_path / "store"]
        options = {"env": os.environ | defaults | settings, "text": True}
        with subprocess.Popen([*job, "1"], **options) as lost:
            survivor = subprocess.run([*job, "0"], capture_output=True, timeout=120, **options)
        assert lost.returncode == 0
        assert "without an answer from rank 1" in survivor.stderr, survivor.stderr
        assert "NaN" in survivor.stdout
        assert "tokens" not in survivor.stdout
        return survivor

    return run


@pytest.mark.gpu
def test_a_rank_that_is_lost_under_replay_ends_the_process(lose_a_rank_under_replay):
    survivor = lose_a_rank_under_replay()
    assert survivor.returncode != 0
    assert "poll names" not in survivor.stdout


@pytest.mark.gpu
def test_a_setting_leaves_that_failure_to_poll(lose_a_rank_under_replay):
    survivor = lose_a_rank_under_replay(FERRO_EP_ON_FAILURE="log")
    assert survivor.returncode == 0, survivor.stderr
    assert "poll names [1]" in survivor.stdout


@collective
def test_poll_raises_once_what_a_call_left_behind(rank):
    buffer, (x, ids, _) = deep_ep.Buffer(dist.group.WORLD), Job((4, 4, 4)).inputs(rank)
    buffer.poll()
    ids[2, 1] = EXPERTS
    # Reading a count waits for the GPU.
    buffer.low_latency_dispatch(x, ids, MAX_TOKENS, EXPERTS)[1].tolist()
    with pytest.raises(ferro_ep.ExpertIdError, match="token 2, slot 1"):
        buffer.poll()
    buffer.poll()
    buffer.destroy()


@pytest.mark.parametrize("generation", ["V1", "V2"])
@collective
def test_a_rank_with_a_bad_id_can_go_on_with_the_result(rank, generation):
    x, ids, _ = Job((4, 4, 4), dtype=torch.float32).inputs(rank)
    if rank.index == 0:
        ids[2, 1] = EXPERTS
    if generation == "V1":
        buffer = deep_ep.Buffer(dist.group.WORLD)
        _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
        options = {"num_tokens_per_expert": per_expert, "is_token_in_rank": in_rank}
    else:
        buffer = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=MAX_TOKENS)
        options = {"num_experts": EXPERTS}

    if rank.index == 0:
        with pytest.raises(ferro_ep.ExpertIdError, match="token 2, slot 1") as caught:
            buffer.dispatch(x, topk_idx=ids, **options)
        rows, *_, handle, _ = caught.value.result
    else:
        rows, *_, handle, _ = buffer.dispatch(x, topk_idx=ids, **options)
    copies = sum((ids // LOCAL == owner).any(1, keepdim=True) for owner in range(RANKS))
    torch.testing.assert_close(buffer.combine(rows, handle)[0], x * copies)
    buffer.destroy()


@collective
def test_low_latency_limits_that_differ_are_named(rank):
    buffer, (x, ids, _) = deep_ep.Buffer(dist.group.WORLD), Job().inputs(rank)
    with pytest.raises(ferro_ep.MismatchError, match="max_tokens = 200 but rank 1 has 300"):
        buffer.low_latency_dispatch(x, ids, 200 + 100 * rank.index, EXPERTS)


@collective
def test_an_unknown_setting_is_refused(rank):
    for name in ("FERRO_EP_ON_FAILURE", "FERRO_EP_TIMEOUT"):
        unknown = mock.patch.dict(os.environ, {name: "trap"})
        with unknown, pytest.raises(ferro_ep.InvalidArgumentError, match=name):
            deep_ep.Buffer(dist.group.WORLD)


@collective
def test_the_timeout_s_variable_applies_to_v2(rank):
    if rank.index == 0:
        short = mock.patch.dict(os.environ, FERRO_EP_TIMEOUT="0.2")
        with short, pytest.raises(ferro_ep.RankTimeoutError, match=r"within 0\.2 s"):
            deep_ep.ElasticBuffer(dist.group.WORLD, hidden=8)

"""Several memory domains, with rows on the process group."""

import contextlib
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ferro_ep
from ferro_ep._group import Group
from layer import SHARED, assert_close, dense_step, gemm_dtype, layer, leaves, new_buffer, step
from ranks import collective
from reference import Job, assert_same, gather


@contextlib.contextmanager
def every_rank_alone():
    with mock.patch.dict(os.environ, FERRO_EP_TOPOLOGY="nolocal"):
        yield


@collective
def test_a_layer_and_its_gradients_match_one_process(rank):
    job = Job(dtype=gemm_dtype(rank))
    with every_rank_alone(), new_buffer(rank, expert_alignment=8, **SHARED) as buffer:
        assert buffer.domains == [0, 1, 2]
        rows, _ = buffer.dispatch(*job.inputs(rank))
        found = step(functools.partial(layer, buffer), *leaves(job, rank))
        assert buffer.counters().network_bytes > 0
        assert buffer.counters().remote_bytes == 0
    assert_same(rows, gather(job.x, job.expanded(rank.index, 8)))
    assert_close(found, dense_step(job, rank))


@collective
def test_a_missing_rank_is_named(rank):
    # The failed call leaves receives behind, which end with their group.
    group = dist.new_group()
    with every_rank_alone():
        buffer = new_buffer(rank, group, timeout=1)
    dist.barrier()
    if rank.index != 1:
        with pytest.raises(ferro_ep.RankTimeoutError) as caught:
            buffer.dispatch(*Job().inputs(rank))
        assert caught.value.missing == [1]
    dist.barrier()


@pytest.mark.gpu_only
@collective
def test_nccl_carries_gpu_and_host_memory(rank):
    # NCCL takes only one rank on a GPU, but that may send to itself.
    group = dist.new_group([0], backend="nccl")
    if rank.index != 0:
        return
    transport = Group(group).transport(rank.device)
    sent = [torch.arange(999, device=device) for device in (rank.device, "cpu")]
    received = [torch.zeros_like(tensor) for tensor in sent]
    torch.cuda.synchronize()
    messages = [
        [(0, it.data_ptr(), it.nbytes, it.is_cuda) for it in side] for side in (sent, received)
    ]
    assert transport.reaches_gpu_memory
    assert transport.start(0, *messages)(30) == []
    for found, wanted in zip(received, sent, strict=True):
        assert torch.equal(found, wanted)
    dist.destroy_process_group(group)

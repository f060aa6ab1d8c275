"""Several NVLink domains, with rows on libfabric over TCP or on the group."""

import contextlib
import functools
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import ferro_ep
import test_buffer
import test_cuda
import test_elastic
import test_errors
import test_legacy
import test_low_latency
from ferro_ep import _native
from ferro_ep._group import Group
from layer import SHARED, assert_close, dense_step, gemm_dtype, layer, leaves, new_buffer, step
from ranks import collective, topology
from reference import EXPERTS, Job, assert_same, gather
from test_dropin_tensors import v1, v1_step, v2, v2_step
from test_programs import torchrun

LATENCY = {"mode": "latency"}
MODES = pytest.mark.parametrize("mode", [SHARED, LATENCY], ids=["throughput", "latency"])

# Tests of one domain, with their arguments.
ANY_DEVICE = {
    "fp8": (test_buffer.test_fp8_is_quantized_on_the_way, LATENCY, "ue8m0"),
    "many plans": (test_buffer.test_many_plans_wait_for_their_backward, LATENCY),
    "overflow": (test_errors.test_too_few_rows_are_reported_on_every_rank,),
    "regroup": (test_errors.test_survivors_regroup_after_a_timeout,),
    "V1 handle": (test_legacy.test_dispatch_zeroes_the_weights_of_other_ranks, 100, True),
    "V1 low latency": (test_low_latency.test_dispatch_fills_each_expert_s_rows, "fp8"),
    "V1 combine": (test_low_latency.test_combine_weights_and_rounds_once,),
    "V1 hooks": (test_low_latency.test_hooks_interleave_two_batches,),
    **{
        f"V1 mask by {cause}": (
            test_low_latency.test_ranks_carry_on_without_a_masked_one_and_take_it_back,
            cause,
        )
        for cause in ("update", "dispatch")
    },
    "V1 survivors": (test_low_latency.test_the_survivors_alone_clean_their_masks, "ended"),
    "V2 compact": (test_elastic.test_compact_dispatch, True),
    "V2 expanded": (test_elastic.test_expanded_dispatch_of_fp8, False),
}
GRAPHS = {
    "a layer": (test_cuda.test_a_graph_replays_forward_and_backward_with_new_routing, LATENCY),
    "V1": (test_low_latency.test_a_graph_replays_with_new_routing,),
    "V2 compact": (test_elastic.test_a_graph_replays_a_step_without_sync, False),
    "V2 expanded": (test_elastic.test_a_graph_replays_a_step_without_sync, True),
}


@contextlib.contextmanager
def over_libfabric():
    """A domain for each rank. Every buffer inside must take libfabric, and make no transport."""
    create, networks = _native.Engine, set()

    def observed(*arguments):
        engine = create(*arguments)
        networks.add(engine.network)
        return engine

    with (
        topology("nolocal", "libfabric"),
        mock.patch.object(_native, "Engine", observed),
        mock.patch.object(Group, "transport") as transport,
    ):
        yield
    assert networks == {"libfabric"}
    transport.assert_not_called()


@contextlib.contextmanager
def recording_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def check_a_layer(rank, mode):
    job = Job(dtype=gemm_dtype(rank))
    with new_buffer(rank, expert_alignment=8, **mode) as buffer:
        assert buffer.domains == [0, 1, 2]
        rows, _ = buffer.dispatch(*job.inputs(rank))
        found = step(functools.partial(layer, buffer), *leaves(job, rank))
        assert buffer.counters().network_bytes > 0
        assert buffer.counters().remote_bytes == 0
    assert_same(rows, gather(job.x, job.expanded(rank.index, 8)))
    assert_close(found, dense_step(job, rank))


@MODES
@collective
def test_a_layer_and_its_gradients_match_one_process(rank, mode):
    with over_libfabric():
        check_a_layer(rank, mode)


@collective
def test_so_do_they_on_the_group(rank):
    with topology("nolocal", "group"):
        check_a_layer(rank, SHARED)


@pytest.mark.parametrize("case", ANY_DEVICE)
@collective
def test_calls_behave_as_in_one_domain(rank, case):
    test, *arguments = ANY_DEVICE[case]
    with over_libfabric():
        test.__wrapped__(rank, *arguments)


@pytest.mark.parametrize("generation", ["V1", "V2", "V2 expanded"])
@collective
def test_a_step_of_the_drop_in_differs_only_in_rounding(rank, generation):
    create, calls = (v1, v1_step) if generation == "V1" else (v2, v2_step)
    options = {"expand": True} if generation == "V2 expanded" else {}
    inputs, results = Job(dtype=torch.float32).inputs(rank), []
    for setting in (contextlib.nullcontext(), over_libfabric()):
        with setting:
            buffer = create()
            results.append(calls(buffer, *inputs, lambda tensor: tensor, **options))
            buffer.destroy()
    (*moved, out, weights), (*moved_across, out_across, weights_across) = results
    torch.testing.assert_close(moved_across, moved, rtol=0, atol=0)
    torch.testing.assert_close((out_across, weights_across), (out, weights))


@collective
def test_the_internode_calls_of_v1_make_a_round_trip(rank):
    x, ids, _ = Job(dtype=torch.float32).inputs(rank)
    with over_libfabric():
        buffer = v1()
        *layout, _ = buffer.get_dispatch_layout(ids, EXPERTS)
        per_rank, per_host, per_expert, in_rank = layout
        rows, *_, handle, _ = buffer.internode_dispatch(
            x, None, per_rank, per_host, in_rank, per_expert, ids
        )
        out = buffer.internode_combine(rows, handle)[0]
        torch.testing.assert_close(out, x * in_rank.sum(1, keepdim=True))
        buffer.destroy()


@pytest.mark.gpu_only
@pytest.mark.parametrize("case", GRAPHS)
@collective
def test_graphs_replay_as_in_one_domain(rank, case):
    test, *arguments = GRAPHS[case]
    with over_libfabric():
        test.__wrapped__(rank, *arguments)


@pytest.mark.gpu_only
@MODES
@collective
def test_the_first_calls_can_be_captured(rank, mode):
    side, graph, tokens = torch.cuda.Stream(), torch.cuda.CUDAGraph(), (20, 7, 33)
    x, ids, weights = inputs = Job(tokens, dtype=torch.float32).inputs(rank)
    with over_libfabric(), new_buffer(rank, **mode) as buffer:
        with torch.cuda.graph(graph, stream=side):
            out = buffer.combine(*buffer.dispatch(x.requires_grad_(), ids, weights))
            (gradient,) = torch.autograd.grad(out, x, out.detach())
        for seed in (1, 2, 3):
            for held, new in zip(inputs, Job(tokens, seed, x.dtype).inputs(rank), strict=True):
                held.detach().copy_(new)
            graph.replay()
            factor = (weights * (ids >= 0)).sum(1, keepdim=True)
            torch.testing.assert_close((out, gradient), (x * factor, x * factor**2))


@pytest.mark.gpu
def test_training_in_two_domains_of_two_ranks_matches_one_process():
    with topology("vnode:2", "libfabric"):
        assert "match, on 4 ranks (cuda)" in torchrun("cuda", 4, "examples/train_moe.py")


@collective
def test_the_argument_comes_before_the_variable(rank):
    for name, given, wanted in (
        ("auto", "libfabric", None),
        ("nolocal", None, "group"),
        ("nolocal", "libfabric", "libfabric"),
    ):
        with topology(name, "group"), new_buffer(rank, network=given) as buffer:
            assert buffer.network == wanted


@collective
def test_an_unknown_network_is_refused(rank):
    with pytest.raises(ferro_ep.InvalidArgumentError, match="network is 'ucx'; use auto"):
        new_buffer(rank, network="ucx")
    with topology("auto", "ucx"), pytest.raises(ValueError, match="FERRO_EP_NETWORK is 'ucx'"):
        new_buffer(rank)


@collective
def test_only_auto_warns_of_tcp(rank):
    without_rdma = mock.patch.dict(os.environ, FERRO_EP_NICS="lo")
    for network in ("auto", "libfabric"):
        with without_rdma, topology("nolocal", network), recording_warnings() as caught:
            new_buffer(rank, mode="latency").close()
        found = [str(it.message) for it in caught if it.category is RuntimeWarning]
        assert any("over TCP" in message for message in found) == (network == "auto"), found
        assert not any("latency mode" in message for message in found), found


@collective
def test_only_the_group_takes_a_small_buffer_out_of_latency_mode(rank):
    for network in ("libfabric", "group"):
        with topology("nolocal", network), new_buffer(rank) as buffer:
            # A buffer in latency mode has no heap.
            assert buffer.is_shared(buffer.dispatch(*Job().inputs(rank))[0]) == (network == "group")
    with topology("nolocal", "group"), pytest.warns(RuntimeWarning, match="latency mode was asked"):
        new_buffer(rank, mode="latency").close()


@collective
def test_the_group_refuses_masks(rank):
    with topology("nolocal", "group"):
        with new_buffer(rank) as buffer, pytest.raises(ferro_ep.Error, match="network"):
            buffer.regroup(None)
        with pytest.raises(ferro_ep.Error, match="mask_missing"):
            test_low_latency.new_buffer(enable_shrink=True)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_process_can_exit_with_its_buffer_open(kind, tmp_path):
    job = [sys.executable, Path(__file__).with_name("exit_job.py"), kind, tmp_path / "store"]
    with topology("nolocal", "libfabric"):
        environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ}
    with subprocess.Popen([*job, "1"], env=environment) as other:
        subprocess.run([*job, "0"], env=environment, timeout=120, check=True)
    assert other.returncode == 0

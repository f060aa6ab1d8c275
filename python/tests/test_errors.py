"""Bad input gets a typed error, and loses nothing."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ferro_ep
from layer import SHARED, new_buffer
from ranks import collective
from reference import EXPERTS, LOCAL, MAX_TOKENS, Job, assert_same, gather


def assert_works(buffer, rank):
    job = Job()
    wanted = gather(job.x, job.expanded(rank.index))
    assert_same(buffer.dispatch(*job.inputs(rank))[0][: len(wanted)], wanted)


@pytest.mark.parametrize("max_rows", [None, 200])
@collective
def test_one_rank_s_bad_arguments_send_nothing(rank, max_rows):
    x, ids, weights = Job().inputs(rank)
    with new_buffer(rank, max_rows=max_rows, **SHARED) as buffer:
        rows, plan = buffer.dispatch(x, ids, weights)
        bad_dispatches = [
            ("float64", (x.double(), ids)),
            ("on meta", (x.to("meta"), ids)),
            ("on meta", (x, ids.to("meta"))),
            ("dense", (x, ids.to_sparse())),
            ("shape", (x[None], ids)),
            ("shape", (x[1:], ids)),
            ("shape", (x, ids[:, 1:].contiguous())),
            ("16 bytes", (x[:, :4].contiguous(), ids)),
            ("limit", (x.repeat(1, 2), ids)),
            (f"limit of {MAX_TOKENS}", (x.repeat(2, 1), ids.repeat(2, 1))),
            ("use an integer type", (x, ids.float())),
            ("use an integer type", (x, ids > 0)),
            ("complex", (x.cfloat().conj(), ids)),
            ("use a floating-point type", (x, ids, weights.int())),
            ("torch.Tensor", (x, ids.tolist())),
            ("torch.Tensor", (x, ids, 1.0)),
        ]
        bad_combines = [
            ("type", (rows.view(torch.int32), plan)),
            ("on meta", (rows.to("meta"), plan)),
            ("not this buffer's", (rows, None)),
        ]
        bad_formats = [("no scale format", ("e5m2",)), ("no scale format", (None,))]
        for call, cases in (
            (buffer.dispatch, bad_dispatches),
            (buffer.combine, bad_combines),
            (lambda name: buffer.dispatch_fp8(x, ids, scale_format=name), bad_formats),
        ):
            for message, arguments in cases if rank.index == 0 else ():
                with pytest.raises(ferro_ep.InvalidArgumentError, match=message):
                    call(*arguments)
        assert_works(buffer, rank)


@collective
def test_torch_func_is_refused(rank):
    x, ids, _ = Job().inputs(rank)
    with new_buffer(rank) as buffer:
        with pytest.raises(ferro_ep.UnsupportedError, match="autograd"):
            torch.func.grad(lambda x: buffer.dispatch(x, ids)[0].sum())(x)
        x, ids, _ = Job((3, 3, 3)).inputs(rank)
        for transform in (torch.func.vmap, torch.func.functionalize):
            with pytest.raises(ferro_ep.UnsupportedError, match="autograd"):
                transform(lambda x: buffer.dispatch(x, ids)[0])(x)


@collective
def test_bad_settings_are_refused(rank):
    for message, options in [
        ("multiple of 8", {"hidden": 12}),
        ("-1", {"max_tokens": -1}),
        ("expert count", {"experts": 0}),
        ("mode", {"mode": "fast"}),
        ("warps is 17", {"warps": 17}),
        ("power of two", {"chunk_tokens": 24}),
        ("lag is 128", {"lag": 128}),
        ("handle kind", {"handle": "pigeon"}),
        ("timeout", {"timeout": -1}),
        ("timeout", {"timeout": float("nan")}),
        ("timeout", {"timeout": "long"}),
        ("max_rows is 1.5", {"max_rows": 1.5}),
        ("process group", {"group": "world"}),
    ]:
        with pytest.raises(ferro_ep.InvalidArgumentError, match=message):
            new_buffer(rank, **options)
    with pytest.raises(ferro_ep.MismatchError, match="max_hidden = 8 but rank 1 has 16"):
        new_buffer(rank, hidden=8 * (1 + rank.index))


@collective
def test_settings_that_one_rank_refuses_reach_the_others(rank):
    for message, options in [
        ("multiple of 8", {"hidden": 12}),
        ("max_rows is -1", {"max_rows": -1}),
        ("expert count", {"experts": 0}),
        ("the mode is 'fast'", {"mode": "fast"}),
    ]:
        if rank.index == 1:
            with pytest.raises(ferro_ep.InvalidArgumentError, match=message):
                new_buffer(rank, **options)
        else:
            with pytest.raises(ferro_ep.GroupError, match=f"on rank 1: .*{message}"):
                new_buffer(rank)


@collective
def test_a_closed_buffer_says_so(rank):
    buffer = new_buffer(rank, **SHARED)
    buffer.close()
    buffer.close()
    with pytest.raises(ferro_ep.InvalidArgumentError, match="closed"):
        buffer.dispatch(*Job().inputs(rank))


def finished(buffer, *arguments):
    buffer.dispatch(*arguments)
    buffer.synchronize()


@pytest.mark.parametrize("max_rows", [None, 200])
@collective
def test_a_bad_id_is_named_and_strands_nobody(rank, max_rows):
    x, ids, _ = Job().inputs(rank)
    with new_buffer(rank, max_rows=max_rows, **SHARED) as buffer:
        if rank.index == 0:
            ids[3, 2] = EXPERTS
            with pytest.raises(ferro_ep.ExpertIdError, match="token 3, slot 2"):
                finished(buffer, x, ids)
        else:
            finished(buffer, x, ids)
        assert_works(buffer, rank)


@pytest.mark.parametrize("max_rows", [None, 200])
@collective
def test_a_rank_with_a_bad_id_keeps_in_step(rank, max_rows):
    x, ids, _ = Job(dtype=torch.float32).inputs(rank)
    if rank.index == 0:
        ids[3, 2] = EXPERTS
    with new_buffer(rank, max_rows=max_rows, **SHARED) as buffer:
        buffer.combine(*buffer.dispatch(x.requires_grad_(), ids)).sum().backward()
        routed = ((ids >= 0) & (ids < EXPERTS)).sum(1, keepdim=True)
        assert_same(x.grad, routed.expand_as(x).float())
        assert_works(buffer, rank)
        if rank.index == 0:
            with pytest.raises(ferro_ep.ExpertIdError, match="token 3, slot 2"):
                buffer.poll()
        buffer.synchronize()


@pytest.mark.parametrize("failure", ["MismatchError", "RowBudgetError"])
@collective
def test_a_bad_id_of_a_failed_call_is_not_raised_later(rank, failure):
    x, ids, _ = Job().inputs(rank)
    ids[:1] = EXPERTS
    with new_buffer(rank, max_rows=20 if failure == "RowBudgetError" else None) as buffer:
        with pytest.raises(getattr(ferro_ep, failure)):
            finished(buffer, x.half() if failure == "MismatchError" and rank.index else x, ids)
        if failure == "MismatchError":
            buffer.regroup(None)
        finished(buffer, *Job((1, 1, 1)).inputs(rank))


@collective
def test_ctrl_c_ends_a_wait_and_the_ranks_can_regroup(rank):
    with new_buffer(rank, **SHARED) as buffer:
        if rank.index == 0:
            sent = []

            def interrupt():
                sent.append(time.monotonic())
                os.kill(os.getpid(), signal.SIGINT)

            inputs, handler = Job().inputs(rank), signal.default_int_handler
            handler = signal.signal(signal.SIGINT, handler)
            threading.Timer(0.3, interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                buffer.dispatch(*inputs)
            signal.signal(signal.SIGINT, handler)
            # The deadline is 30 s. The bound leaves a busy machine some time.
            assert time.monotonic() - sent[0] < 5
            with pytest.raises(ferro_ep.Error, match="interrupted; regroup"):
                buffer.dispatch(*inputs)
        dist.barrier()
        buffer.regroup(None)
        assert_works(buffer, rank)


@collective
def test_a_signal_handler_that_calls_the_waiting_buffer_is_refused(rank):
    buffer = new_buffer(rank, **SHARED)
    if rank.index == 0:
        inputs = Job().inputs(rank)
        handler = signal.signal(signal.SIGUSR1, lambda *_: buffer.close())
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        with pytest.raises(ferro_ep.InvalidArgumentError, match="signal handler"):
            buffer.dispatch(*inputs)
        signal.signal(signal.SIGUSR1, handler)
    dist.barrier()


@collective
def test_too_few_rows_are_reported_on_every_rank(rank):
    job = Job()
    with new_buffer(rank, max_rows=10 if rank.index == 1 else 200, **SHARED) as buffer:
        with pytest.raises(ferro_ep.RowBudgetError) as caught:
            finished(buffer, *job.inputs(rank))
        error = caught.value
        assert (error.rank, error.needed, error.budget) == (1, len(job.expanded(1)), 10)
        small = Job((1, 1, 0))
        _, plan = buffer.dispatch(*small.inputs(rank))
        assert plan.offsets[-1] == len(small.expanded(rank.index))


@collective
def test_other_threads_run_while_a_call_waits(rank):
    # Rank 2 makes its call only after a second thread has run on each of the waiting ranks.
    with new_buffer(rank, **SHARED) as buffer:
        second_thread = threading.Timer(0.3, dist.barrier, [dist.new_group()])
        second_thread.start()
        if rank.index == 2:
            second_thread.join()
        assert_works(buffer, rank)
        second_thread.join()


@collective
def test_a_missing_rank_is_named(rank):
    buffer, inputs = new_buffer(rank, timeout=1, **SHARED), Job().inputs(rank)
    if rank.index != 2:
        with pytest.raises(ferro_ep.RankTimeoutError) as caught:
            buffer.dispatch(*inputs)
        assert caught.value.missing == [2]
    dist.barrier()
    with new_buffer(rank) as second:
        assert_works(second, rank)


@collective
def test_survivors_regroup_after_a_timeout(rank):
    job, survivors = Job(dtype=torch.float32), dist.new_group([0, 2])
    x, ids, _ = job.inputs(rank)
    with new_buffer(rank, timeout=2, **SHARED) as buffer:
        if rank.index != 1:
            with pytest.raises(ferro_ep.RankTimeoutError):
                buffer.dispatch(x, ids)
            buffer.regroup(survivors)
            reached = (ids >= 0) & (ids // LOCAL != 1)
            out = buffer.combine(*buffer.dispatch(x, ids))
            torch.testing.assert_close(out, x * reached.sum(1, keepdim=True))
        buffer.regroup(dist.group.WORLD)
        assert_works(buffer, rank)


@collective
def test_ranks_that_disagree_get_no_rows(rank):
    x, ids, _ = Job().inputs(rank)
    buffer = new_buffer(rank, **SHARED)
    with pytest.raises(ferro_ep.MismatchError, match="dtype"):
        finished(buffer, x.half() if rank.index == 1 else x, ids)
    dist.barrier()

"""A small MoE layer over the native interface, and the same one in a single process."""

import contextlib
import threading
import time

import torch

import ferro_ep
from reference import EXPERTS, HIDDEN, LOCAL, MAX_TOKENS, TOPK

SHARED = {"mode": "throughput", "heap_bytes": 32 << 20}


def new_buffer(rank, group=None, **options):
    limits = {"max_tokens": MAX_TOKENS, "hidden": HIDDEN, "topk": TOPK, "experts": EXPERTS}
    return ferro_ep.Buffer(group, device=rank.device, **{"timeout": 30, **limits, **options})


def expert_matrices(dtype):
    generator = torch.Generator().manual_seed(99)
    return (torch.randn(EXPERTS, HIDDEN, HIDDEN, generator=generator) / HIDDEN**0.5).to(dtype)


def layer(buffer, x, ids, weights, matrices):
    rows, plan = buffer.dispatch(x, ids, weights)
    with buffer.shared_memory():
        rows = torch._grouped_mm(rows.tanh(), matrices, offs=plan.offsets)
    return buffer.combine(rows, plan)


def leaves(job, rank):
    """The arguments of `layer` after the buffer."""
    x, ids, weights = job.inputs(rank)
    matrices = expert_matrices(job.dtype).split(LOCAL)[rank.index].to(rank.device, copy=True)
    return x.requires_grad_(), ids, weights.requires_grad_(), matrices.requires_grad_()


def step(function, x, ids, weights, matrices):
    """The output, and the gradients of half its square."""
    out = function(x, ids, weights, matrices)
    return out.detach(), *torch.autograd.grad(out, (x, weights, matrices), out.detach())


def dense_step(job, rank, weighted=True):
    x, weights = (torch.cat(parts).double().requires_grad_() for parts in (job.x, job.weights))
    ids, matrices = torch.cat(job.ids), expert_matrices(job.dtype).double().requires_grad_()
    every = torch.einsum("th,ehg->teg", x.tanh(), matrices)
    chosen = every[torch.arange(len(ids))[:, None], ids]
    out = (chosen * ((weights if weighted else weights * 0 + 1) * (ids >= 0))[..., None]).sum(1)
    grads = torch.autograd.grad(out, (x, weights, matrices), out.detach())
    by_token = [tensor.split(job.tokens)[rank.index] for tensor in (out.detach(), *grads[:2])]
    return *by_token, grads[2].split(LOCAL)[rank.index]


def assert_close(found, wanted):
    """Within a few roundings of the layer's type, relative to each tensor's norm."""
    limit = 4 * torch.finfo(found[0].dtype).eps if found[0].element_size() == 2 else 1e-5
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.cpu().double() - theirs).norm() <= limit * theirs.norm()


def gemm_dtype(rank):
    """The most precise type that a grouped GEMM takes without waiting for the device."""
    return torch.bfloat16 if rank.device.type == "cuda" else torch.float32


@contextlib.contextmanager
def slow_producer(pieces, threshold):
    """For each `(to, source, counter)`, waits a while, copies, and only then raises the counter."""

    def produce(wait):
        for to, source, counter in pieces:
            wait()
            to.copy_(source)
            counter.fill_(threshold)

    if pieces[0][0].is_cuda:
        # A kernel that is loaded later would wait for the combine.
        torch.cuda._sleep(1)
        pieces[0][2].fill_(0)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            produce(lambda: torch.cuda._sleep(4_000_000))
        yield
        torch.cuda.synchronize()
    else:
        thread = threading.Thread(target=produce, args=(lambda: time.sleep(0.005),))
        thread.start()
        yield
        thread.join()

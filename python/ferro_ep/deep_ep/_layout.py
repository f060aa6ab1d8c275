"""Where this rank's tokens go, from their ids."""

import functools

import torch
from torch import Tensor

from ferro_ep import _native

_kernel = functools.cache(_native.LayoutKernel)


def count_layout(topk_idx: Tensor, ranks: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns tokens by rank, slots by expert, and whether each token goes to each rank."""
    device = topk_idx.device
    if topk_idx.is_cuda:
        counts = torch.empty(ranks + experts, dtype=torch.int32, device=device)
        in_rank = torch.empty(topk_idx.shape[0], ranks, dtype=torch.bool, device=device)
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        _kernel(device).launch(stream, topk_idx.contiguous(), counts, in_rank)
        per_rank, per_expert = counts.split_with_sizes((ranks, experts))
        return per_rank, per_expert, in_rank
    owners = topk_idx // (experts // ranks)
    in_rank = (owners[:, None, :] == torch.arange(ranks, device=device)[:, None]).any(2)
    named = topk_idx[(topk_idx >= 0) & (topk_idx < experts)]
    return in_rank.sum(0, dtype=torch.int32), named.bincount(minlength=experts).int(), in_rank

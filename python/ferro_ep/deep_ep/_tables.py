"""The small tables that DeepEP's calls return. On a GPU, `csrc/tables.cu` makes them."""

import functools

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep.errors import InvalidArgumentError

_MOST_EXPERTS = 2048

_kernel = functools.cache(_native.Kernel)


def count_layout(topk_idx: Tensor, ranks: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns tokens by rank, slots by expert, and whether each token goes to each rank."""
    if experts > _MOST_EXPERTS:
        raise InvalidArgumentError(f"there are {experts} experts; use at most {_MOST_EXPERTS}")
    device, (tokens, topk) = topk_idx.device, topk_idx.shape
    if not topk_idx.is_cuda:
        owners = topk_idx // (experts // ranks)
        in_rank = (owners[:, None, :] == torch.arange(ranks, device=device)[:, None]).any(2)
        named = topk_idx[(topk_idx >= 0) & (topk_idx < experts)]
        return in_rank.sum(0, dtype=torch.int32), named.bincount(minlength=experts).int(), in_rank

    ids, size = topk_idx.contiguous(), 4 * (ranks + experts)
    counts = torch.empty(ranks + experts, dtype=torch.int32, device=device)
    in_rank = torch.empty(tokens, ranks, dtype=torch.bool, device=device)
    inputs = (ids.data_ptr(), ids.element_size(), tokens, topk, ranks, experts)
    arguments = (*inputs, counts.data_ptr(), in_rank.data_ptr())
    stream, zero = torch._C._cuda_getCurrentRawStream(device.index), (counts.data_ptr(), size)
    _kernel(device.index, "count_layout").launch(stream, tokens, arguments, size, zero)
    per_rank, per_expert = counts.split_with_sizes((ranks, experts))
    return per_rank, per_expert, in_rank


def copy_tables(
    plan: _native.Plan, rows: int, with_ids: bool, with_weights: bool, head: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """Copies of the received ids and weights, which the caller may change and keep.

    Rows past the plan's get -1 and 0. `head` gets the plan's first words; for a GPU it is pinned.
    """
    spec, memory = plan.spec, plan.memory
    device, width = memory.device, 1 if spec.expert_major else spec.topk
    shape = (rows,) if spec.expert_major else (rows, width)
    ids = torch.empty(shape, dtype=torch.int64, device=device) if with_ids else None
    weights = torch.empty(shape, dtype=torch.float32, device=device) if with_weights else None
    ids_word = spec.part("topk_idx")[0] // 4 if with_ids else 0
    weights_word, held = spec.part("weights")[0] // 4, min(rows, spec.rows) * width
    head_words = 0 if head is None else head.numel()

    if not memory.is_cuda:
        if head is not None:
            head.copy_(memory[:head_words])
        if ids is not None:
            ids.fill_(-1).view(-1)[:held] = memory[ids_word:][:held]
        if weights is not None:
            weights.zero_().view(-1)[:held] = memory[weights_word:][:held].view(torch.float32)
    elif with_ids or with_weights or head_words:
        wanted = rows * width if with_ids or with_weights else 0
        outputs = [0 if out is None else out.data_ptr() for out in (ids, weights, head)]
        arguments = (memory.data_ptr(), ids_word, weights_word, held, wanted, *outputs, head_words)
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        _kernel(device.index, "copy_tables").launch(stream, wanted, arguments)
    return ids, weights

"""The small tables that DeepEP's calls return. On a GPU, `csrc/compat/tables.cu` makes them."""

import weakref
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ferro_ep import _native
from ferro_ep._tensors import check_tensor
from ferro_ep._torch_compat import is_capturing, version
from ferro_ep.errors import InvalidArgumentError, UnsupportedError

# They stay loaded for good, since graphs may hold them.
table_kernels = cache(_native.TableKernels)

# A matrix, and the new one to copy it to.
Copy: TypeAlias = tuple[Tensor, Tensor]


class Tables(NamedTuple):
    """Copies from a plan, which the caller may change and keep."""

    ids: Tensor | None = None
    weights: Tensor | None = None
    # Where the rows of each source rank end, or if they are expert-major, those of each expert.
    ends: Tensor | None = None


class Layout(NamedTuple):
    tokens_by_rank: Tensor
    slots_by_expert: Tensor
    is_token_in_rank: Tensor


def count_layout(topk_idx: Tensor, ranks: int, experts: int) -> Layout:
    if experts > _native.MAX_EXPERTS:
        raise InvalidArgumentError(f"num_experts is {experts}; use at most {_native.MAX_EXPERTS}")
    if topk_idx.is_cuda:
        counts, in_rank = table_kernels(topk_idx.device).count_layout(topk_idx, ranks, experts)
        by_rank, by_expert = counts.split_with_sizes((ranks, experts))
        return Layout(by_rank, by_expert, in_rank)

    check_tensor("topk_idx", topk_idx, torch.device("cpu"), (None, None), readable=True)
    if topk_idx.is_floating_point() or topk_idx.is_complex() or topk_idx.dtype == torch.bool:
        raise InvalidArgumentError(f"topk_idx has type {topk_idx.dtype}; use an integer type")
    ids = topk_idx.long()
    owners = ids // (experts // ranks)
    in_rank = (owners[:, None, :] == torch.arange(ranks, device="cpu")[:, None]).any(2)
    by_expert = ids[(ids >= 0) & (ids < experts)].bincount(minlength=experts)
    return Layout(in_rank.sum(0, dtype=torch.int32), by_expert.int(), in_rank)


class LayoutCheck:
    """Rows follow `topk_idx` here and `is_token_in_rank` in DeepEP, so the two must agree.

    Comparing them makes the host wait for a GPU. So a pair is trusted there if `count_layout` made
    the one from the other, and PyTorch has counted no change to either since. Ids that change
    without a count are followed, as they are by every dispatch.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        # For each `is_token_in_rank`, its ids and the state of the pair.
        self._made_from = WeakIdKeyDictionary()

    def note(self, topk_idx: Tensor, in_rank: Tensor, experts: int) -> None:
        if in_rank.is_cuda:
            self._made_from[in_rank] = weakref.ref(topk_idx), _state(topk_idx, in_rank, experts)

    def check(self, topk_idx: Tensor, in_rank: Tensor, experts: int) -> None:
        if (noted := self._made_from.get(in_rank)) is not None:
            ids, state = noted
            if ids() is topk_idx and state == _state(topk_idx, in_rank, experts):
                return
        check_tensor("topk_idx", topk_idx, in_rank.device, (len(in_rank), None), readable=True)
        check_tensor("is_token_in_rank", in_rank, None, (None, None), readable=True)
        if in_rank.is_cuda and is_capturing():
            raise UnsupportedError(
                "a graph cannot compare is_token_in_rank with topk_idx; pass the result of "
                "get_dispatch_layout, and change neither after that call"
            )
        if not torch.equal(in_rank, count_layout(topk_idx, self._ranks, experts).is_token_in_rank):
            raise UnsupportedError(
                "is_token_in_rank disagrees with topk_idx; set the ids of unsent slots to -1, "
                "then call get_dispatch_layout"
            )


def _state(topk_idx: Tensor, in_rank: Tensor, experts: int) -> tuple[int | None, ...]:
    return version(topk_idx), version(in_rank), experts


def copy_matrices(copies: Sequence[Copy]) -> None:
    """Up to three, of one device."""
    if copies and copies[0][1].is_cuda:
        table_kernels(copies[0][1].device).copy_matrices(copies)
        return
    for source, target in copies:
        target.copy_(source.detach())


def copy_tables(
    plan: _native.Plan,
    rows: int,
    with_ids: bool,
    with_weights: bool,
    with_ends: bool = False,
    copies: Sequence[Copy] = (),
) -> Tables:
    """Rows past the plan's get -1 and 0. On a GPU, the same launch makes the `copies`.

    On the CPU no launch is to be saved, so it leaves the ends to the handle.
    """
    wanted, memory = (with_ids, with_weights, with_ends), plan.memory
    if not (any(wanted) or copies):
        return Tables()
    if memory.is_cuda:
        return Tables(*table_kernels(memory.device).copy_tables(plan, rows, wanted, copies))

    copy_matrices(copies)
    layout = plan.layout
    shape = (rows,) if layout.expert_major else (rows, layout.topk)

    def padded(table: Tensor, fill: int, dtype: torch.dtype) -> Tensor:
        copy = table.new_full(shape, fill, dtype=dtype)
        copy.view(-1)[: len(table)] = table[: copy.numel()]
        return copy

    return Tables(
        padded(memory[layout.topk_idx], -1, torch.int64) if with_ids else None,
        padded(memory.view(torch.float32)[layout.weights], 0, torch.float32)
        if with_weights
        else None,
    )

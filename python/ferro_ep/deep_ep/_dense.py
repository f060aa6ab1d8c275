"""Conversions between `[tokens, topk]` slots and the `[tokens, experts]` tables of HybridEP."""

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._engine import as_size
from ferro_ep._tensors import check_tensor

# The attribute in which a map from `indices_to_map` keeps its top-k.
_TOPK = "_ferro_ep_topk"


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """The bool map and the float32 probabilities of some ids. An id of -1 selects nothing."""
    experts = as_size("num_of_experts", num_of_experts)
    ids = check_tensor("topk_idx", topk_idx, None, (num_of_tokens, None), readable=True).long()
    routing_map = to_dense(torch.ones_like(ids, dtype=torch.float32), ids, experts) != 0
    setattr(routing_map, _TOPK, ids.shape[1])
    if topk_weights is None:
        return routing_map, None
    weights = check_tensor("topk_weights", topk_weights, ids.device, ids.shape, readable=True)
    return routing_map, to_dense(weights.float(), ids, experts)


def ids_of_map(routing_map: Tensor) -> Tensor:
    """Each token's experts in ascending order, as int64, and then -1.

    All ranks must use one top-k, and finding the largest would make the host wait. So it is the
    largest that the engine takes, unless the map knows its own. A token with more experts than that
    gets ids that are out of range, which dispatch reports.
    """
    experts = routing_map.shape[1]
    topk = min(getattr(routing_map, _TOPK, _native.MAX_TOPK), experts)
    to_end = torch.arange(experts, 0, -1, dtype=torch.int32, device=routing_map.device)
    found = (routing_map * to_end).topk(min(topk + 1, experts)).values.long()
    ids = torch.where(found[:, :topk] > 0, experts - found[:, :topk], -1)
    return ids.masked_fill_(found[:, topk:] > 0, experts) if topk < experts else ids


def to_slots(dense: Tensor, ids: Tensor) -> Tensor:
    """Each slot's value. It is arbitrary where the id names no expert."""
    return dense.detach().gather(1, ids.clamp(0, dense.shape[1] - 1))


def to_dense(values: Tensor, ids: Tensor, experts: int) -> Tensor:
    """Each slot's value at its expert, and 0 elsewhere. PyTorch refuses an id past the experts."""
    is_empty = ids == -1
    dense = values.new_zeros(len(ids), experts)
    return dense.scatter_add_(1, ids.masked_fill(is_empty, 0), values.masked_fill(is_empty, 0))

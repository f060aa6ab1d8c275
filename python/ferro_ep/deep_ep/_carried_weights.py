"""A compact V2 dispatch delivers the weights of all slots, and a plan knows only the local ones.

So the weights travel with each row, as further columns of its scales.
"""

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._shared_memory import round_up
from ferro_ep._tensors import check_tensor
from ferro_ep.deep_ep._tables import Copy, copy_matrices
from ferro_ep.errors import InvalidArgumentError


def join(scales: Tensor | None, weights: Tensor) -> Tensor:
    """What to send in place of `scales`."""
    weights = weights.detach().float()
    if scales is None:
        return weights
    check_tensor("the scales", scales, weights.device, (len(weights), None), readable=True)
    if scales.element_size() > weights.element_size():
        raise InvalidArgumentError(f"the scales have type {scales.dtype}; use at most 4 bytes")
    weights = weights.resolve_neg().contiguous().view(scales.dtype)
    columns = scales.shape[1]
    joined = weights.new_empty(len(weights), columns + weights.shape[1])
    copy_matrices([(scales, joined[:, :columns]), (weights, joined[:, columns:])])
    return joined


def split(
    arrived: Tensor, topk: int, column_major: bool
) -> tuple[Tensor | None, Tensor, list[Copy]]:
    """New tensors for the received scales and weights, and the copies that will fill them."""
    rows = len(arrived)
    weights = arrived.new_empty(rows, topk, dtype=torch.float32)
    like_scales = weights.view(arrived.dtype)
    columns = arrived.shape[1] - like_scales.shape[1]
    copies = [(arrived[:, columns:], like_scales)]
    if not columns:
        return None, weights, copies
    if column_major:
        pitch = round_up(rows, _native.ROW_ALIGNMENT // arrived.element_size())
        scales = arrived.new_empty(columns, pitch).t()[:rows]
    else:
        scales = arrived.new_empty(rows, columns)
    return scales, weights, [*copies, (arrived[:, :columns], scales)]

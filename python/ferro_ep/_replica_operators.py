"""The calls on replicas as operators. As in `_calls`, a buffer goes by its key."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from ferro_ep import _calls, _native
from ferro_ep._tensors import FLOATS, as_bytes


@custom_op("ferro_ep::plan_replicas", mutates_args=())
def plan_replicas(
    topk_idx: Tensor,
    key: int,
    experts: int,
    mapping_shape: list[int],
    exact: bool,
    min_rows: int | None,
) -> tuple[Tensor, Tensor]:
    layout = _calls.find(key)
    return _native.plan_replicas(layout, topk_idx, experts, mapping_shape, exact, min_rows)


@custom_op("ferro_ep::place", mutates_args=())
def place(topk_idx: Tensor, key: int, experts: int, placement: Tensor) -> Tensor:
    return _native.place(_calls.find(key), topk_idx, experts, placement)


@custom_op("ferro_ep::copy_weights", mutates_args=("spares",))
def copy_weights(weights: Tensor, spares: Tensor, mapping: Tensor, key: int) -> None:
    _copy(weights, spares, mapping, key)


@custom_op("ferro_ep::sum_gradients", mutates_args=("gradients",))
def sum_gradients(gradients: Tensor, spares: Tensor, mapping: Tensor, key: int) -> None:
    _native.sum_gradients(_calls.find(key), _rows(gradients), _rows(spares), mapping)


@custom_op("ferro_ep::replicate", mutates_args=())
def replicate(weights: Tensor, mapping: Tensor, key: int) -> Tensor:
    out, own = _with_spares(weights, mapping, key), len(weights)
    _copy(out[:own].copy_(weights), out[own:], mapping, key)
    return out


@custom_op("ferro_ep::replicate_backward", mutates_args=())
def _replicate_backward(grad: Tensor, mapping: Tensor, key: int) -> Tensor:
    own = len(grad) - mapping.shape[1]
    out = _without_spares(grad, mapping, key).copy_(grad[:own])
    _native.sum_gradients(_calls.find(key), _rows(out), _rows(grad[own:]), mapping)
    return out


def _copy(weights: Tensor, spares: Tensor, mapping: Tensor, key: int) -> None:
    weights, spares = _rows(weights), _rows(spares)
    if weights.dtype not in FLOATS:
        weights, spares = as_bytes(weights.contiguous()), as_bytes(spares)
    _native.copy_weights(_calls.find(key), weights, spares, mapping)


def _rows(tensor: Tensor) -> Tensor:
    """A row for each expert. It is a view if the tensor is contiguous."""
    return tensor.reshape(len(tensor), math.prod(tensor.shape[1:]))


@plan_replicas.register_fake
def _fake_plan(
    topk_idx: Tensor, key: int, experts: int, mapping_shape: list[int], *_: object
) -> tuple[Tensor, Tensor]:
    return _fake_place(topk_idx), topk_idx.new_empty(mapping_shape, dtype=torch.int32)


def _fake_place(topk_idx: Tensor, *_: object) -> Tensor:
    return topk_idx.new_empty(topk_idx.shape, dtype=torch.int32)


def _with_spares(weights: Tensor, mapping: Tensor, key: int) -> Tensor:
    return weights.new_empty(weights.shape[0] + mapping.shape[1], *weights.shape[1:])


def _without_spares(grad: Tensor, mapping: Tensor, key: int) -> Tensor:
    return grad.new_empty(grad.shape[0] - mapping.shape[1], *grad.shape[1:])


def _save_mapping(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, mapping, ctx.key = inputs
    ctx.save_for_backward(mapping)


def _replicate_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _replicate_backward(grad, *ctx.saved_tensors, ctx.key), None, None


place.register_fake(_fake_place)
replicate.register_fake(_with_spares)
_replicate_backward.register_fake(_without_spares)
replicate.register_autograd(_replicate_gradient, setup_context=_save_mapping)

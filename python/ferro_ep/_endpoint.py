"""Dispatch and combine as functions of tensors, without gradients."""

from typing import Any

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._engine import Engine, matrix_shape, table

# As a row count: wait until it is known.
EXACT = -1
FP8_BLOCK = 128


class Endpoint:
    """An engine and the shape of its plans. A routed plan goes by its memory and its tokens."""

    def __init__(self, engine: Engine, spec: _native.Spec) -> None:
        self._engine, self._native, self._spec = engine, engine.native, spec

    def dispatch(
        self, x: Tensor, topk_idx: Tensor, weights: Tensor | None, rows: int
    ) -> tuple[Tensor, Tensor | None, Tensor, int]:
        """Returns the rows, no scales, and the plan."""
        engine = self._engine
        if rows != EXACT:
            return _native.whole_dispatch(
                self._native, self._spec, x, topk_idx, weights, rows, engine.empty_shared, None
            )
        hidden, tokens = matrix_shape("x", x)[1], matrix_shape("topk_idx", topk_idx)[0]
        plan = _native.Plan(self._native, self._spec, tokens)
        engine.check_rows(x, tokens)
        engine.bad_ids.hold(_native.route, self._native, plan, topk_idx, weights)
        engine.bad_ids.hold(self._native.synchronize)
        out = engine.heap.empty(int(table(plan, "row_count")), hidden, x.dtype)
        _native.dispatch(self._native, plan, None, None, x, out)
        engine.bad_ids.release()
        return out, None, plan.memory, tokens

    def dispatch_fp8(
        self, x: Tensor, topk_idx: Tensor, weights: Tensor | None, rows: int, scale_format: str
    ) -> tuple[Tensor, Any, Tensor, int]:
        """Returns the rows, their scales, and the plan."""
        shared = self._engine.empty_shared
        # As None, it would switch quantising off.
        quantize = str(scale_format)
        return _native.whole_dispatch(
            self._native, self._spec, x, topk_idx, weights, rows, shared, quantize
        )

    def combine(self, rows: Tensor, memory: Tensor, tokens: int, weighted: bool) -> Tensor:
        return _native.whole_combine(self._native, self._spec, rows, memory, tokens, weighted)

    def redispatch(self, x: Tensor, memory: Tensor, rows: int) -> Tensor:
        tokens, hidden = x.shape
        plan = _native.Plan(self._native, self._spec, tokens, memory)
        out = self._engine.heap.empty(rows, hidden, x.dtype)
        _native.dispatch(self._native, plan, None, None, x, out)
        return out

    def combine_backward(self, grad: Tensor, rows: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        plan = _native.Plan(self._native, self._spec, grad.shape[0], memory)
        grad_rows = self._engine.heap.empty(rows.shape[0], rows.shape[1], rows.dtype)
        grad_weights = self._engine.empty(plan.tokens, self._spec.topk, torch.float32)
        _native.combine_backward(self._native, plan, grad, rows, grad_rows, grad_weights)
        return grad_rows, grad_weights


def scale_layout(hidden: int, scale_format: str) -> tuple[int, torch.dtype]:
    """The columns and type of the scales that quantising gives."""
    if scale_format == "ue8m0":
        return -(-hidden // (4 * FP8_BLOCK)), torch.int32
    return -(-hidden // FP8_BLOCK), torch.float32

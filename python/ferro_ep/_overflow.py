"""Finds the slots whose rows would lie past `max_rows`.

A trial plan with room for the worst case gives every slot its row. Each rank then marks its rows
that fit, and the marks travel back to the slots as the gradients of weights do.
"""

import weakref

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._engine import Shape
from ferro_ep._torch_compat import without_dispatch_modes
from ferro_ep.errors import InvalidArgumentError

_by_key: "weakref.WeakValueDictionary[int, Trials]" = weakref.WeakValueDictionary()


class Trials:
    """The trial plans of the buffer that has `key`."""

    def __init__(
        self, key: int, engine: _native.Engine, shape: Shape, max_tokens: int, max_rows: int
    ) -> None:
        self._engine, self._shape, self._max_tokens = engine, shape, max_tokens
        # An expert that is cut short still gets its padding.
        self._fitting_rows = max_rows - max_rows % shape.alignment
        # The engine counts the slots of every routing, and these never got a row.
        with without_dispatch_modes(), torch.inference_mode(False):
            self._counted = torch.zeros(shape.experts, dtype=torch.int64, device=engine.device)
        _by_key[key] = self

    def drop(self, topk_idx: Tensor) -> Tensor:
        layout = _native.PlanLayout(self._engine, self._shape, self._max_tokens, None)
        plan = _native.route(layout, topk_idx)
        counts = plan.memory[layout.expert_counts]
        self._counted[: len(counts)].add_(counts)
        return ids_within(self._fitting_rows, plan, topk_idx)

    def without(self, rows_by_expert: list[int]) -> list[int]:
        """The engine's counts, less those of the trials."""
        pairs = zip(rows_by_expert, self._counted.tolist(), strict=False)
        return [rows - counted for rows, counted in pairs]


def ids_within(rows: int, trial: _native.Plan, topk_idx: Tensor) -> Tensor:
    """The ids that routed `trial`, with -1 where a slot lies past its receiver's `rows`."""
    layout = trial.layout
    columns = 1 if layout.expert_major else layout.topk
    fits = trial.memory.new_zeros(layout.max_rows, columns, dtype=torch.float32)
    fits[:rows].fill_(1)
    return topk_idx.long().masked_fill(_native.combine_weights(trial, fits) == 0, -1)


def drop_overflow(topk_idx: Tensor, key: int) -> Tensor:
    if (trials := _by_key.get(key)) is None:
        raise InvalidArgumentError("the buffer is gone; keep it as long as the code that calls it")
    return trials.drop(topk_idx)

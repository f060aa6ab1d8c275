"""The plan that the native interface hands out."""

from typing import Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ferro_ep import _native, _operators
from ferro_ep._tensors import FLOATS, check_tensor, local, refuse_transforms
from ferro_ep._torch_compat import version
from ferro_ep.errors import InvalidArgumentError


class Owner(Protocol):
    """What a plan needs of its buffer. The slices of a plan's memory are its public tables."""

    _key: int
    _rows: int
    _topk: int
    _is_compact: bool
    _row_ids: slice
    _row_weights: slice
    _offsets: slice
    _counts: slice
    _overflow: slice
    _copies_tables: bool


class Plan:
    """Where the rows of one dispatch went. Any number can be alive at once.

    Its tensors are on the buffer's device, and ready in stream order. They are read-only:
    `combine` refuses a plan whose tensors were changed in place, or else ignores the change.
    """

    # The values below are those of most plans, which are then quicker to make.
    # The extension's plan, unless an operator routed this one.
    _routed: _native.Plan | None = None
    # The rows of dispatch's output, unless that is the buffer's fixed count.
    _rows: int | None = None
    # Dispatch's weights if they need a gradient, with their version at that time.
    _weights: Tensor | None = None
    _weights_version: int | None = None
    # What the caller's tables are views of, and its version when the first was taken.
    _tables: Tensor | None = None
    _tables_version: int | None = None

    def __init__(self, buffer: Owner, memory: Tensor, tokens: int, weights: Tensor | None) -> None:
        self._buffer, self._memory, self._tokens = buffer, memory, tokens
        self._is_weighted = weights is not None
        if weights is not None and weights.requires_grad:
            # The compiler tracks no versions, but it removes a copy that is not needed.
            if is_compiling():
                self._weights = weights.to(torch.float32, copy=True)
            else:
                self._weights, self._weights_version = weights, version(weights)

    @property
    def offsets(self) -> Tensor:
        """The row at which each local expert ends, padding included: a grouped GEMM's `offs`."""
        return self._table(self._buffer._offsets)

    @property
    def counts(self) -> Tensor:
        """The rows of each local expert, without padding."""
        return self._table(self._buffer._counts)

    @property
    def overflow(self) -> Tensor:
        """One element: 0, or the rows that `max_rows` lacks. Counts and offsets are then 0."""
        overflow = self._table(self._buffer._overflow)
        # No change to an inference tensor can be seen. Only the backward pass follows the other
        # tables, and an inference tensor has none, but combine follows this one.
        return overflow if self._tables_version is not None or is_compiling() else overflow.clone()

    def row_weights(self) -> Tensor:
        """Each row's weight: float32 `[rows, 1]`, or `[rows, topk]` if the rows are compact.

        Padding and other ranks' slots have 0, and rows that did not arrive are uninitialised. Apply
        them at the experts, and pass `weighted=False` to `combine`.

        Differentiable in dispatch's weights. The backward pass is then collective, so all ranks
        must use the results of equally many of these calls.
        """
        buffer = self._buffer
        shape = [self._row_count(), buffer._topk if buffer._is_compact else 1]
        if self._weights is None or not torch.is_grad_enabled():
            return self._by_row(buffer._row_weights, shape).view(torch.float32)
        if not is_compiling():
            refuse_transforms()
            self._check_unchanged()
        weights: Tensor = _operators.row_weights(self._memory, self._weights, buffer._key, shape)
        return weights

    def row_experts(self) -> Tensor:
        """Each row's local expert: int32 `[rows, 1]`, or `[rows, topk]` if the rows are compact.

        Other ranks' slots and rows that did not arrive have -1. Padding has its expert.
        """
        buffer, rows = self._buffer, self._row_count()
        if buffer._is_compact:
            return self._by_row(buffer._row_ids, [rows, buffer._topk])
        offsets = self.offsets
        numbers = torch.arange(rows, dtype=torch.int32, device=offsets.device)[:, None]
        experts = torch.searchsorted(offsets, numbers, right=True, out_int32=True)
        return experts.masked_fill(experts == offsets.shape[0], -1)

    def placeholder(self, x: Tensor) -> Tensor:
        """Stands for the rows of `x` in autograd, where only quantized rows were sent.

        It is `[rows, hidden]` zeros of `x`'s type, and takes no memory. Its gradient is combined
        into that of `x`. So add it to the dequantized rows, or make it an input of the
        `autograd.Function` that multiplies the quantized ones.
        """
        x = local("x", x)
        check_tensor("x", x, self._memory.device, (self._tokens, None), FLOATS)
        if not is_compiling():
            refuse_transforms(x)
        rows: Tensor = _operators.placeholder(x, self._memory, self._buffer._key, self._row_count())
        return rows

    def __deepcopy__(self, memo: object) -> "Plan":
        return self

    def _row_count(self) -> int:
        return self._buffer._rows if self._rows is None else self._rows

    def _by_row(self, table: slice, shape: list[int]) -> Tensor:
        return self._table(slice(table.start, table.start + shape[0] * shape[1])).view(shape)

    def _table(self, table: slice) -> Tensor:
        if is_compiling():
            return self._memory[table].clone()
        if self._tables is None:
            self._tables = self._memory
            if self._buffer._copies_tables:
                with torch.inference_mode(self._memory.is_inference()):
                    self._tables = self._memory.clone()
            self._tables_version = version(self._tables)
        return self._tables[table]

    def _check_unchanged(self, uses_weights: bool = True) -> None:
        """The kernels follow the tables, and the gradient is that of the weights as they were."""
        if self._tables is not None and version(self._tables) != self._tables_version:
            raise InvalidArgumentError(
                "one of the plan's tensors was changed in place; dispatch again, and change a clone"
            )
        if (
            uses_weights
            and self._weights_version is not None
            and torch.is_grad_enabled()
            and version(self._weights) != self._weights_version  # type: ignore[arg-type]
        ):
            raise InvalidArgumentError(
                "topk_weights was changed in place after dispatch, whose weights combine applies, "
                "so its gradient would be wrong; change it before dispatch, or change a clone"
            )

"""DeepEP 2.5's plan of tensors that a buffer will allocate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ferro_ep._shared_memory import round_up
from ferro_ep.errors import InvalidArgumentError

_ALIGNMENT = 256


def get_num_allocation_alignment() -> int:
    """The planned tensors start at multiples of this. A buffer takes sizes of any alignment."""
    return _ALIGNMENT


def get_num_tma_alignment() -> int:
    """DeepEP needs an expert's bytes to be a multiple of this. Any size works here."""
    return 32


class BufferAllocator:
    """Hands out meta tensors, which become real ones when a buffer is made with it."""

    def __init__(self) -> None:
        self.num_bytes, self.materialized = 0, False
        # Each tensor with its first byte.
        self.allocations: list[tuple[Tensor, int]] = []

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._check_unused()
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self.allocations.append((tensor, self.num_bytes))
        self.num_bytes += round_up(tensor.nbytes, _ALIGNMENT)
        return tensor

    def materialize(self, storage: Tensor) -> None:
        """Makes each tensor a view of `storage`, which is `num_bytes` of uint8."""
        self._check_unused()
        self.materialized = True
        for tensor, start in self.allocations:
            part = storage[start : start + tensor.nbytes]
            torch.utils.swap_tensors(tensor, part.view(tensor.dtype).view(tensor.shape))

    def _check_unused(self) -> None:
        if self.materialized:
            raise InvalidArgumentError("the plan's tensors are allocated already; make a new plan")

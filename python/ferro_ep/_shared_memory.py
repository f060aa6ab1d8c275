"""The shared heap as PyTorch's caching allocator sees it."""

import functools
import time
import warnings

import torch

from ferro_ep import _native
from ferro_ep._torch_compat import memory_fraction

_MIB = 1 << 20
# The allocator asks for a larger segment than it needs below this size, and for granules above.
_LEAST_SEGMENT, _GRANULE = 20 * _MIB, 2 * _MIB
# A GPU is near its limit when less than this share of its memory has yet to be reserved.
_NEAR_LIMIT = 1 / 16
# Asking the driver for the free memory takes longer than a call, so its answer is kept this long.
_FREE_MEMORY_NS = 2_000_000


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def heap_size(wanted: int) -> int:
    """The size of a heap that the caching allocator takes as one segment."""
    return wanted and max(_LEAST_SEGMENT, round_up(wanted, _GRANULE))


def holds_tensors(pool: torch.cuda.MemPool, gpu: int, heap_address: int) -> bool:
    """Whether the heap holds any, once the work on those that are gone has ended."""
    torch.cuda.synchronize(gpu)
    return any(it["address"] == heap_address and it["allocated_size"] for it in pool.snapshot())


class AllocatingInHeap:
    """Directs this thread's CUDA allocations to the heap, where that is possible and safe."""

    def __init__(self, engine: _native.Engine) -> None:
        self._engine = engine
        self._scopes: list[_native.PoolScope | None] = []

    def __enter__(self) -> None:
        scope = self._engine.enter_heap()
        if scope is not None and _depends_on_cache(self._engine):
            scope.leave()
            warnings.warn(
                "the GPU is nearly full, and PyTorch cannot release its cached memory inside "
                "shared_memory(), so tensors there are ordinary and rows take the slower path; "
                "call torch.cuda.empty_cache(), or use less memory",
                RuntimeWarning,
                stacklevel=2,
            )
        self._scopes.append(scope)

    def __exit__(self, *exception: object) -> None:
        if (scope := self._scopes.pop()) is not None:
            scope.leave()


def _depends_on_cache(engine: _native.Engine) -> bool:
    """Whether an allocation could well fail unless the allocator releases its cache.

    It does not do that, for any thread, while one thread allocates in a pool.
    """
    gpu = engine.device.index
    free, total = _free_and_total(gpu, time.monotonic_ns() // _FREE_MEMORY_NS)
    allowed = total * memory_fraction(gpu)
    if allowed == total and free >= _NEAR_LIMIT * total:
        return False
    stats = torch.cuda.memory_stats_as_nested_dict(gpu)
    reserved, active, split = (
        stats[f"{name}_bytes"]["all"]["current"]
        for name in ("reserved", "active", "inactive_split")
    )
    unreserved = min(free, allowed - reserved)
    # Only segments that are entirely free can be released, and the heap is not among them.
    releasable = reserved - active - split - engine.heap_bytes
    return bool(unreserved < _NEAR_LIMIT * total and unreserved < releasable)


@functools.lru_cache(maxsize=1)
def _free_and_total(gpu: int, period: int) -> tuple[int, int]:
    return torch.cuda.mem_get_info(gpu)

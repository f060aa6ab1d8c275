"""Tensors in the shared heap, where peers read and write rows in place."""

import contextlib
import ctypes
import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ferro_ep import _native

MIB = 1 << 20
# The caching allocator serves requests of up to this size from segments of their own.
_SMALL_BYTES = MIB
# It asks for a larger segment than it needs below this size, and for whole granules above.
_LEAST_SEGMENT, _GRANULE = 20 * MIB, 2 * MIB


class _Thread(threading.local):
    pool: object = None


_thread = _Thread()


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def heap_size(wanted: int) -> int:
    """The size of a heap that the caching allocator takes as one segment."""
    return wanted and max(_LEAST_SEGMENT, round_up(wanted, _GRANULE))


def is_inside_pool() -> bool:
    return _thread.pool is not None


class Heap:
    """A heap with no room: all tensors are ordinary."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._allocator = device, _native.Allocator(device)
        self._addresses = range(0)

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.device == self._device and tensor.data_ptr() in self._addresses

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """A shared tensor if there is room, else an ordinary one."""
        return self._allocator.matrix(rows, columns, dtype)

    def allocating(self) -> AbstractContextManager[None]:
        """Directs this thread's allocations to the heap, as far as the device allows."""
        return contextlib.nullcontext()


class HostHeap(Heap):
    """CPU calls end before they return, so a block is free as soon as its tensor is."""

    def __init__(self, device: torch.device, engine: _native.Engine, size: int) -> None:
        super().__init__(device)
        self._engine = engine
        if whole := engine.allocate(size):
            self._addresses = range(whole.address, whole.address + size)

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = rows * columns * dtype.itemsize
        block = self._engine.allocate(size) if size else None
        if block is None:
            return super().empty(rows, columns, dtype)
        memory: Any = (ctypes.c_char * size).from_address(block.address)
        memory.block = block
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        # Not a view, which autograd would not let the caller change in place.
        return super().empty(0, 0, dtype).set_(storage, 0, (rows, columns), (columns, 1))


class CudaHeap(Heap):
    """The heap as one segment of a `torch.cuda.MemPool`, under the caching allocator's rules.

    A segment belongs to one stream: here the first that allocates. Nothing is shared during a
    capture, since the pool would hand a graph's memory out again while it can still be replayed.
    """

    def __init__(
        self, device: torch.device, engine: _native.Engine, size: int, stream: Callable[[], int]
    ) -> None:
        super().__init__(device)
        self._unclaimed = engine.allocate(size)
        self._size = size
        self._current_stream = stream
        self._stream: int | None = None
        self._pool: _Pool | None = None
        self._live: dict[weakref.ref[torch.UntypedStorage], int] = {}

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        needed = rows * columns * dtype.itemsize
        size = max(needed, 2 * _SMALL_BYTES)
        # The pool could spill too, but would then keep that memory from the rest of the program.
        fits = needed and sum(self._live.values()) + size <= self._size
        pool = self._open_pool() if fits else None
        if pool is None:
            return self._allocator.matrix(rows, columns, dtype)
        entered = pool.enter()
        try:
            if size == needed:
                tensor = self._allocator.matrix(rows, columns, dtype)
            else:
                tensor = self._allocator.vector(size // dtype.itemsize, dtype).resize_(
                    rows, columns
                )
        finally:
            if entered:
                pool.leave()
        self._live[weakref.ref(tensor.untyped_storage(), self._live.pop)] = size
        return tensor

    def allocating(self) -> AbstractContextManager[None]:
        pool = self._open_pool()
        return super().allocating() if pool is None else _Allocating(pool)

    def _open_pool(self) -> "_Pool | None":
        if torch.cuda.is_current_stream_capturing():
            return None
        if self._unclaimed is not None:
            block, self._unclaimed = self._unclaimed, None
            self._claim(block)
        return self._pool if self._stream == self._current_stream() else None

    def _claim(self, block: _native.Block) -> None:
        try:
            self._pool = _Pool(self._device)
            with block, _Allocating(self._pool):
                whole = torch.empty(self._size, dtype=torch.uint8, device=self._device)
            problem = None if whole.data_ptr() == block.address else "it took other memory"
        except RuntimeError as error:
            problem = str(error)
        if problem is None:
            self._addresses = range(block.address, block.address + self._size)
            self._stream = self._current_stream()
        else:
            warnings.warn(
                f"PyTorch's allocator cannot use the shared heap ({problem}), so rows take the "
                "slower path through ordinary memory; check PYTORCH_CUDA_ALLOC_CONF",
                stacklevel=1,
            )


class _Pool:
    """`torch.cuda.use_mem_pool`, but it can be nested and costs a fraction of the time."""

    def __init__(self, device: torch.device) -> None:
        with torch.cuda.device(device):
            self._pool = torch.cuda.MemPool(_pluggable().allocator())
        self._index, self._id = device.index, self._pool.id

    def enter(self) -> bool:
        """Returns whether to leave it: inside another pool, that one keeps the thread."""
        if _thread.pool is not None:
            return False
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._index, self._id)
        _thread.pool = self
        return True

    def leave(self) -> None:
        _thread.pool = None
        torch._C._cuda_endAllocateToPool(self._index, self._id)
        torch._C._cuda_releasePool(self._index, self._id)


class _Allocating:
    def __init__(self, pool: _Pool) -> None:
        self._pool = pool

    def __enter__(self) -> None:
        self._entered = self._pool.enter()

    def __exit__(self, *exception: object) -> None:
        if self._entered:
            self._pool.leave()


@functools.cache
def _pluggable() -> Any:
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        _native.__file__, "ferro_ep_allocate", "ferro_ep_free"
    )
    # Segments point to it without owning it, and may be freed while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(allocator))
    return allocator

"""Carries rows between memory domains, on the user's own process group or communicator."""

import ctypes
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

# The peer, the address, the size, and whether it is in GPU memory.
Message: TypeAlias = tuple[int, int, int, bool]
# Waits so many seconds at most, and returns the peers that are not done.
Wait: TypeAlias = Callable[[float], list[int]]

_MPI_MOST_BYTES = 1 << 30
# Far from the tags that programs choose. Each transport takes two.
_gloo_tags = itertools.count(0x4645_0000, 2)


class Transport(Protocol):
    """The Python side of the engine's `Transport`."""

    reaches_gpu_memory: bool

    def start(self, channel: int, sends: list[Message], receives: list[Message]) -> Wait: ...
    def close(self) -> None: ...


def next_gloo_tag() -> int:
    return next(_gloo_tags)


class MpiTransport:
    reaches_gpu_memory = False

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator.Dup()

    def start(self, channel: int, sends: list[Message], receives: list[Message]) -> Wait:
        calls = ((self._communicator.Irecv, receives), (self._communicator.Isend, sends))
        requests = [
            (peer, call(_host_bytes(address + at, min(size - at, _MPI_MOST_BYTES)), peer, channel))
            for call, messages in calls
            for peer, address, size, _ in messages
            for at in range(0, size, _MPI_MOST_BYTES)
        ]
        return lambda seconds: _poll([(peer, it.Test) for peer, it in requests], seconds)

    def close(self) -> None:
        self._communicator.Free()


class GlooTransport:
    """Waits on other threads: a wait of gloo's own that times out closes all its connections."""

    reaches_gpu_memory = False

    def __init__(self, group: dist.ProcessGroup, tag: int) -> None:
        self._group, self._tag = group, tag

    def start(self, channel: int, sends: list[Message], receives: list[Message]) -> Wait:
        works: dict[int, list[dist.Work]] = {}
        missing: set[int] = set()
        for call, messages in ((self._group.recv, receives), (self._group.send, sends)):
            for message in messages:
                peer = message[0]
                try:
                    work = call([_tensor(message)], peer, self._tag + channel)
                    works.setdefault(peer, []).append(work)
                except RuntimeError:
                    missing.add(peer)
        done: set[int] = set()

        def finish(peer: int) -> None:
            try:
                for work in works[peer]:
                    work.wait()
            except RuntimeError:
                return
            done.add(peer)

        def wait(seconds: float) -> list[int]:
            deadline = time.monotonic() + seconds
            threads = [threading.Thread(target=finish, args=(peer,), daemon=True) for peer in works]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))
            return sorted(missing | (works.keys() - done))

        return wait

    def close(self) -> None:
        pass


class NcclTransport:
    """NCCL moves only GPU memory, and has one queue, so its roll call would never be answered."""

    reaches_gpu_memory = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device = group, device

    def start(self, channel: int, sends: list[Message], receives: list[Message]) -> Wait:
        if channel != 0 or not (sends or receives):
            return lambda _: []
        targets = [_tensor(message) for message in receives]
        arrivals = [
            it if it.is_cuda else torch.empty_like(it, device=self._device) for it in targets
        ]
        departures = [_tensor(message).to(self._device) for message in sends]
        operations = [
            dist.P2POp(call, tensor, group=self._group, group_peer=message[0])
            for call, tensors, messages in (
                (dist.irecv, arrivals, receives),
                (dist.isend, departures, sends),
            )
            for tensor, message in zip(tensors, messages, strict=True)
        ]
        works = dist.batch_isend_irecv(operations)

        def wait(seconds: float) -> list[int]:
            if _poll([(0, work.is_completed) for work in works], seconds):
                return sorted({operation.group_peer for operation in operations})
            for target, arrival in zip(targets, arrivals, strict=True):
                if target is not arrival:
                    target.copy_(arrival)
            return []

        return wait

    def close(self) -> None:
        pass


def _host_bytes(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def _tensor(message: Message) -> Tensor:
    _, address, size, on_gpu = message
    if not on_gpu:
        return torch.frombuffer(_host_bytes(address, size), dtype=torch.uint8)
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))


def _poll(tests: Iterable[tuple[int, Callable[[], bool]]], seconds: float) -> list[int]:
    """The peers whose tests have not passed in time. Sleeps grow with the wait."""
    started = time.monotonic()
    left: Sequence[tuple[int, Callable[[], bool]]] = list(tests)
    while True:
        waited = time.monotonic() - started
        left = [(peer, test) for peer, test in left if not test()]
        if not left or waited > seconds:
            return sorted({peer for peer, _ in left})
        time.sleep(0 if waited < 5e-4 else min(waited / 16, 2e-3))

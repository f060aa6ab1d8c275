"""The ranks of a job, from torch.distributed or mpi4py."""

import contextlib
import copy
import json
import socket
import uuid
from collections.abc import Iterator
from concurrent import futures
from typing import Any, Protocol, TypeAlias, runtime_checkable

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore

from ferro_ep import _transport
from ferro_ep._gather import StoreGather, gather_over_mpi
from ferro_ep._torch_compat import backend_name
from ferro_ep._waiting import run_blocking
from ferro_ep.errors import Error, GroupError, InvalidArgumentError, MismatchError

DEFAULT_TIMEOUT = 100.0
_CONNECTING = "the set-up between NVLink domains"


@runtime_checkable
class Communicator(Protocol):
    """What tells an mpi4py communicator, without importing MPI."""

    rank: int
    size: int

    def improbe(self, source: int, tag: int, /) -> Any: ...


AnyGroup: TypeAlias = "dist.ProcessGroup | Communicator | None"


class Group:
    """Carries the messages of set-up, and makes a transport if rows are to travel on the group.

    Its calls are collective. They raise `RankTimeoutError`, `MismatchError` or `GroupError`, and
    let the exception of a signal's handler through.
    """

    def __init__(self, group: AnyGroup) -> None:
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        if isinstance(group, dist.ProcessGroup):
            self.rank, self.size = group.rank(), group.size()
        elif isinstance(group, Communicator):
            self.rank, self.size = group.rank, group.size
        else:
            raise InvalidArgumentError(
                f"the group is {group!r}; call torch.distributed.init_process_group, or pass "
                "a process group that holds this rank or an mpi4py communicator"
            )
        self._group = group
        self._device, self._timeout = torch.device("cpu"), DEFAULT_TIMEOUT
        self._store_is_lost = False

    def for_buffer(self, device: torch.device, timeout: float) -> "Group":
        """The same ranks, with a buffer's device and its deadline in seconds."""
        group = copy.copy(self)
        group._device, group._timeout = device, timeout
        return group

    def like(self, other: "Group") -> "Group":
        """The same ranks, with the device and the deadline of `other`."""
        return self.for_buffer(other._device, other._timeout)

    def for_regroup(self) -> "Group":
        """Doubles the deadline: the others may first spend one waiting for this rank in a call."""
        return self.for_buffer(self._device, 2 * self._timeout)

    def all_gather(self, value: bytes, call: str = "set-up, close or regroup") -> list[bytes]:
        """Every rank's value, in rank order. All ranks must name the same `call`."""
        gathered = [it.partition(b"\n") for it in self._all_gather(f"{call}\n".encode() + value)]
        for rank, (theirs, _, _) in enumerate(gathered):
            if theirs != call.encode():
                raise MismatchError(
                    f"rank {rank} is in {theirs.decode(errors='replace')}, but this rank is in "
                    f"{call}; create, call and destroy buffers in the same order on every rank"
                )
        return [theirs for _, _, theirs in gathered]

    def _all_gather(self, value: bytes) -> list[bytes]:
        with self._reporting("an exchange between the ranks"):
            if not isinstance(self._group, dist.ProcessGroup):
                return gather_over_mpi(self._group, value, self._timeout)
            group = _unwrapped(self._group)
            if (store := self._store_of(group)) is not None:
                try:
                    return StoreGather(store, self.rank, self.size, self._timeout).run(value)
                except Error:
                    raise
                except RuntimeError:
                    # The process that served it has ended, which a group can outlive.
                    self._store_is_lost = True
            return self._gather_without_store(group, value)

    def all_gather_json(self, value: Any, call: str) -> list[Any]:
        return [json.loads(theirs) for theirs in self.all_gather(json.dumps(value).encode(), call)]

    def transport(self) -> _transport.Transport:
        with self._reporting(_CONNECTING):
            if not isinstance(self._group, dist.ProcessGroup):
                return _transport.MpiTransport(self._group, self._timeout)
            group = _unwrapped(self._group)
            arguments = (self._private_store(group), self.rank, self.size, self._timeout)
            if (gpu := self._gpu_of_nccl(group)) is not None:
                return _transport.NcclTransport(*arguments, gpu)
            return _transport.GlooTransport(*arguments)

    def _store_of(self, group: dist.ProcessGroup) -> Store | None:
        store = None if self._store_is_lost else group.get_group_store()
        return None if store is None else PrefixStore("ferro_ep", store)

    def _private_store(self, group: dist.ProcessGroup) -> Store:
        """An empty store for these ranks. Without the group's, the first rank serves one."""
        store = self._store_of(group)
        if store is not None:
            return PrefixStore(self.all_gather_json(uuid.uuid4().hex, _CONNECTING)[0], store)
        host, is_first = socket.gethostname(), self.rank == 0
        server = TCPStore(host, 0, is_master=True) if is_first else None
        host, port = self.all_gather_json([host, server and server.port], _CONNECTING)[0]
        return server or TCPStore(host, port)

    def _gpu_of_nccl(self, group: dist.ProcessGroup) -> torch.device | None:
        """The GPU through which NCCL carries this buffer's data, unless another backend does."""
        if backend_name(group, "cuda") != "nccl":
            return None
        if self._device.type == "cuda":
            return self._device
        if backend_name(group, "cpu") is not None:
            return None
        return torch.device("cuda", torch.cuda.current_device())

    def _gather_without_store(self, group: dist.ProcessGroup, value: bytes) -> list[bytes]:
        gpu = self._device if self._device.type == "cuda" else self._gpu_of_nccl(group)

        def gather() -> list[bytes]:
            values = [value] * self.size
            with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
                dist.all_gather_object(values, value, group)
            return values

        try:
            return run_blocking(gather, self._timeout, cancel=lambda: None)
        except (futures.TimeoutError, RuntimeError) as error:
            cause = str(error) or f"a rank did not arrive within {self._timeout:g} s"
            raise GroupError(
                f"an all-gather on the process group failed: {cause}. The group has no store, or "
                "the process that served it, usually rank 0, has ended, so the missing rank is "
                "unknown; check that every rank is alive, then create a new process group"
            ) from error

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except futures.TimeoutError:
            raise GroupError(
                f"{action} did not end within {self._timeout:g} s; check that the process that "
                "serves the group's store, usually rank 0, and all other ranks can be reached"
            ) from None
        # PyTorch's and mpi4py's errors all derive from this.
        except RuntimeError as error:
            raise GroupError(
                f"{action} failed: {error}; check that every rank is alive and can be reached"
            ) from error


def _unwrapped(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """The group to which a wrapper forwards its calls, or else the group itself.

    Trainers that free their communicators between steps hand out a subclass that holds the real
    group in an attribute, and replace that. So the result must not be kept.
    """
    for held in getattr(group, "__dict__", {}).values():
        if isinstance(held, dist.ProcessGroup) and held.size() == group.size():
            return _unwrapped(held)
    return group

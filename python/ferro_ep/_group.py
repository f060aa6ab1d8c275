"""The ranks of a job, from torch.distributed or mpi4py."""

from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

import torch
import torch.distributed as dist

from ferro_ep import _transport
from ferro_ep.errors import InvalidArgumentError

T = TypeVar("T")


@runtime_checkable
class Communicator(Protocol):
    """What is used of an mpi4py communicator."""

    rank: int
    size: int

    def allgather(self, value: Any, /) -> list[Any]: ...


AnyGroup: TypeAlias = "dist.ProcessGroup | Communicator | None"


class Group:
    """Carries set-up messages, and rows only between memory domains."""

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

    def all_gather(self, value: T) -> list[T]:
        if not isinstance(self._group, dist.ProcessGroup):
            return self._group.allgather(value)
        gathered = [value] * self.size
        dist.all_gather_object(gathered, value, self._group)
        return gathered

    def transport(self, device: torch.device) -> _transport.Transport:
        """Collective."""
        if not isinstance(self._group, dist.ProcessGroup):
            return _transport.MpiTransport(self._group)
        backends = dist.get_backend_config(self._group)
        if "nccl" in backends and (device.type == "cuda" or "gloo" not in backends):
            gpu = device.index if device.type == "cuda" else torch.cuda.current_device()
            return _transport.NcclTransport(self._group, torch.device("cuda", gpu))
        # The first rank's offers never repeat within a group.
        return _transport.GlooTransport(self._group, self.all_gather(_transport.next_gloo_tag())[0])

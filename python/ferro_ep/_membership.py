"""The part of the native buffer that changes its ranks, or gives its memory back."""

import dataclasses
from collections.abc import Iterable
from typing import TypeVar

from ferro_ep import _native
from ferro_ep._engine import OnePerRank, as_size
from ferro_ep._group import AnyGroup, Group

_Self = TypeVar("_Self")


@dataclasses.dataclass
class _Current:
    """The latest group that held every rank that may be alive. A buffer's views share it."""

    group: Group


class Member(OnePerRank):
    """A rank's place among the others."""

    def __init__(self, engine: _native.Engine, group: Group) -> None:
        self._engine, self._current = engine, _Current(group)

    @property
    def is_suspended(self) -> bool:
        """Whether the buffer has given its memory back."""
        return self._engine.is_suspended

    def mask(self, rank: int, *, dead: bool = False) -> None:
        """Carries on without a rank. All others must do so between the same two calls.

        Slots that name its experts are skipped, and weights are not renormalised. `combine` still
        takes older plans, but no backward pass does. `regroup` takes the rank back.

        Args:
            dead: Its process has ended, so it is not told, and its memory is never touched again.
        """
        (self._engine.mask_dead if dead else self._engine.mask)(as_size("the rank to mask", rank))

    def masked_ranks(self) -> list[int]:
        """Waits for this rank's calls, and returns the ranks that are masked."""
        return self._engine.masked_ranks()

    def regroup(self, group: AnyGroup, *, dead: Iterable[int] = ()) -> None:
        """Starts afresh with fewer, more or new ranks, even after a timeout or a mismatch.

        Collective over `group`. Its ranks keep their experts, and slots that name the others' are
        skipped. A new process takes part by creating a buffer with `join`. Tensors and graphs stay
        valid, and earlier plans end. If all other ranks are dead or have never joined, `group`
        becomes the buffer's own.

        Args:
            group: The ranks that carry on, in any order.
            dead: Ranks of this buffer whose processes have ended. Their memory, which fabric and
                legacy handles may have taken with them, is never touched again.
        """
        members = self._members(group)
        for rank in dead:
            self._engine.mask_dead(as_size("a dead rank", rank))
        self._engine.regroup(members.for_regroup())
        self._adopt(members)

    def suspend(self, group: AnyGroup = None) -> None:
        """Gives back the memory of the heap and of the staging, and keeps their addresses.

        Collective over `group`, which is the buffer's own by default and may lack masked ranks.
        It is refused while any rank has a tensor in the shared heap, or an unfinished call.
        Until `resume`, calls are refused. A graph's replay cannot be, and faults the GPU.
        """
        members = self._own_or(group)
        self._engine.suspend(members)
        self._adopt(members)

    def resume(self, group: AnyGroup = None) -> None:
        """Maps new memory at the old addresses, and regroups. Earlier graphs then replay rightly.

        `group` is the buffer's own by default. It may be a new one, as for `regroup`.
        """
        members = self._own_or(group)
        self._engine.resume(members)
        self._adopt(members)

    def close(self, group: AnyGroup = None) -> None:
        """Waits for all ranks, then frees the buffer. Its tensors stay valid.

        `group` is the buffer's own by default. It may lack ranks that are lost.
        """
        self._engine.close(self._own_or(group))

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        # After an error the other ranks may never come, so the buffer is left to the collector.
        if error_type is None:
            self.close()

    def _members(self, group: AnyGroup) -> Group:
        return Group(group).like(self._current.group)

    def _own_or(self, group: AnyGroup) -> Group:
        return self._current.group if group is None else self._members(group)

    def _adopt(self, members: Group) -> None:
        # A rank that is only masked still closes on the earlier group, so the others must too.
        if members.size == len(self._engine.domains) - len(self._engine.absent_ranks()):
            self._current.group = members

"""Points in a CUDA stream. Without a GPU, calls end before they return and these do nothing."""

from collections.abc import Callable
from typing import Any

import torch

from ferro_ep.errors import InvalidArgumentError


class EventHandle:
    """Records the current stream."""

    def __init__(self) -> None:
        self._event = torch.cuda.Event() if torch.cuda.is_initialized() else None
        if self._event is not None:
            self._event.record()

    def __deepcopy__(self, memo: dict[int, object]) -> "EventHandle":
        """It is recorded only once, so copies can share it."""
        return self

    def current_stream_wait(self) -> None:
        """Makes later work on the current stream wait for it."""
        if self._event is not None:
            self._event.wait()


class EventOverlap:
    """The end of a call. As a context manager it waits on leaving.

    Attributes:
        event: `None` if the call was not asynchronous.
        extra_tensors: Kept alive with it.
    """

    def __init__(
        self,
        event: EventHandle | None = None,
        extra_tensors: tuple[torch.Tensor, ...] | None = None,
    ) -> None:
        self.event, self.extra_tensors = event, extra_tensors
        self.hook_after_wait: Callable[[], object] | None = None
        self._release_on_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Makes the current stream wait for the call. The first wait returns the hook's result."""
        if self.event is not None:
            self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        result = None if hook is None else hook()
        if release_handle:
            self.event = None
        return result

    def wait(self) -> Any:
        return self.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        if self.hook_after_wait is not None:
            raise InvalidArgumentError("the event has a hook already; wait for the event first")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *exception: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        self.current_stream_wait(release)

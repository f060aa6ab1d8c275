"""Which stream a call runs on."""

from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch import Tensor

from ferro_ep.deep_ep.utils.event import EventHandle, EventOverlap
from ferro_ep.errors import InvalidArgumentError

AnyEvent: TypeAlias = EventHandle | EventOverlap | None


class Schedule:
    """Runs its body on `stream` after `previous`, or else on the current stream.

    The body allocates on the stream that it runs on, which is safe whichever stream DeepEP's
    `allocate_on_comm_stream` asks for: every tensor that crosses is recorded for the other side.
    """

    def __init__(
        self, stream: torch.cuda.Stream | None, asynchronous: bool, *previous: AnyEvent
    ) -> None:
        self._stream, self._asynchronous = stream, asynchronous
        self._previous = [_unwrapped(event) for event in previous]

    def __enter__(self) -> "Schedule":
        if self._stream is not None:
            self._caller = torch.cuda.current_stream(self._stream.device)
            if self._previous[0] is None:
                self._stream.wait_stream(self._caller)
            torch.cuda.set_stream(self._stream)
        for event in self._previous:
            if event is not None:
                event.current_stream_wait()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._stream is not None:
            torch.cuda.set_stream(self._caller)

    def finish(
        self, inputs: Iterable[Tensor | None], outputs: Iterable[Tensor | None]
    ) -> EventOverlap:
        if self._stream is not None:
            for tensors, stream in ((inputs, self._stream), (outputs, self._caller)):
                for tensor in tensors:
                    if tensor is not None:
                        tensor.record_stream(stream)
        return EventOverlap(EventHandle() if self._asynchronous else None)


def _unwrapped(event: AnyEvent) -> EventHandle | None:
    if isinstance(event, EventOverlap):
        return event.event
    if event is None or isinstance(event, EventHandle):
        return event
    raise InvalidArgumentError(f"the previous event is {event!r}; pass one from capture()")

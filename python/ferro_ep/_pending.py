"""Calls that start now and finish later, and their gradients."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.function import Function

from ferro_ep import _native

_Result = TypeVar("_Result")
_Other = TypeVar("_Other")


class Pending(Generic[_Result]):
    """A call that has started. Its inputs must not change until it is finished."""

    def __init__(self, result: Any, finish: Callable[[], object] | None = None) -> None:
        # The outputs exist from the start, but nothing may read them before `finish`.
        self._result, self._finish = result, finish
        self._steps: list[Callable[[Any], Any]] = []

    def finish(self) -> _Result:
        """Returns the result. The stream that started the call waits for it; the host does not."""
        if self._finish is not None:
            self._finish()
            self._finish = None
        while self._steps:
            self._result = self._steps.pop(0)(self._result)
        result: _Result = self._result
        return result

    def _then(self, step: Callable[[_Result], _Other]) -> "Pending[_Other]":
        """Has `finish` pass the result through `step`."""
        self._steps.append(step)
        return cast("Pending[_Other]", self)


# A way to start a call on a device: one of the next two functions.
Start: TypeAlias = Callable[[torch.device, Callable[[], Any]], Pending[Any]]


def in_order(device: torch.device, call: Callable[[], _Result]) -> Pending[_Result]:
    """Makes the whole call now, on the current stream."""
    return Pending(call())


def on_side_stream(device: torch.device, call: Callable[[], _Result]) -> Pending[_Result]:
    """Makes the call beside the current stream's later work.

    Only the engine's kernels move to the side stream, so no others may read the call's outputs.
    """
    if device.type != "cuda":
        return in_order(device, call)
    running = _SideCall(device)
    return Pending(running.start(call), running.finish)


def split(result: _Result, receive: _native.Pending | None) -> Pending[_Result]:
    """A call of the low-latency protocol, of which the send phase is done."""
    assert receive is not None
    return Pending(result, receive.finish)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # Other ranks wait for its kernels, so they get the next free SMs.
    return torch.cuda.Stream(device, priority=-1)


class _SideCall:
    """Holds a call's tensors until the stream that allocated them has waited for the call."""

    def __init__(self, device: torch.device) -> None:
        self._held: list[Any] = []
        self._own, self._side = torch.cuda.current_stream(device), _side_stream(device)
        self._done = torch.cuda.Event()

    def start(self, call: Callable[[], _Result]) -> _Result:
        try:
            result = _native.on_side_stream(self._follow, self._held, call)
        finally:
            self._done.record(self._side)
        # These hold the plans.
        self._held += (call, result)
        return result

    def _follow(self) -> int:
        self._side.wait_stream(self._own)
        return int(self._side.cuda_stream)

    def finish(self) -> None:
        if self._held:
            self._own.wait_event(self._done)
            self._held.clear()

    # A recomputation that stops early drops a call that it has started.
    __del__ = finish


def with_gradients(
    inputs: tuple[Tensor | None, ...],
    save: Callable[[Any], None],
    start_gradients: Callable[[Any, Tensor], Pending[tuple[Tensor | None, ...]]],
) -> Callable[[Tensor], Tensor]:
    """Makes a call differentiable by two nodes: one now, and one when its result is there.

    The backward pass meets them in reverse. It starts its own call at the second and finishes it at
    the first, so that too overlaps whatever the caller does in between.

    Args:
        inputs: What gets a gradient.
        save: Saves what the backward pass needs in an autograd context.
        start_gradients: Takes that context and the result's gradient.

    Returns:
        A function that makes the second node, and returns the result that it is given.
    """
    link = _Start.apply((save, start_gradients), *inputs)  # type: ignore[no-untyped-call]
    return lambda result: _Finish.apply(link, (result,))  # type: ignore[no-untyped-call]


class _Start(Function):
    @staticmethod
    def forward(ctx: Any, steps: tuple[Any, Any], *inputs: Tensor) -> Tensor:
        save, ctx.start_gradients = steps
        save(ctx)
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        pending, ctx.pending = ctx.pending, None
        return None, *pending.finish()


class _Finish(Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, result: tuple[Tensor]) -> Tensor:
        ctx.start = link.grad_fn
        return result[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, None]:
        ctx.start.pending = ctx.start.start_gradients(ctx.start, grads[0])
        return grads[0].new_empty(0), None

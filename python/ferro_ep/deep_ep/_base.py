"""What all of DeepEP's buffer classes have in common."""

import os
import warnings
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._engine import OnePerRank, Settings, as_seconds, as_size, release_dropped
from ferro_ep._group import DEFAULT_TIMEOUT, AnyGroup, Group
from ferro_ep._shared_memory import round_up
from ferro_ep.deep_ep._endpoint import Endpoint, Limits
from ferro_ep.deep_ep._rejoining import Endpoints, rejoin
from ferro_ep.deep_ep._schedule import AnyEvent, Schedule
from ferro_ep.errors import Error, InvalidArgumentError, RankTimeoutError

# DeepEP's V1 learns no token limit, and V2 may get another in each call. So engines have capacity
# for this many tokens, which costs 16 bytes a slot.
MOST_TOKENS = 1 << 17
# Engines have capacity for this top-k at least, so that few calls need another engine.
LEAST_TOPK = 8
# The SM budget of a V2 or HybridEP call that gives none.
DEFAULT_SMS = 16

_Self = TypeVar("_Self", bound="BaseBuffer")


class Sizes(NamedTuple):
    """What a constructor was given. A limit is 0 if it got none."""

    heap_bytes: int
    tokens: int = 0
    hidden: int = 0
    topk: int = 0


class BaseBuffer(OnePerRank):
    """DeepEP's constructors do not always learn the shape, and calls may exceed it.

    So an engine is also set up by any call that fits none of the earlier ones. Those stay, for
    their handles and graphs, and all share the first one's heap. All ranks must choose the same
    engine, so the choice rests only on what they have in common: the shape of the rows, and the
    largest of their constructors' sizes.
    """

    group: AnyGroup
    _is_newcomer = False

    def __init__(self, group: AnyGroup, sizes: Sizes, timeout: float) -> None:
        self._timeout, self._on_failure = as_seconds(timeout), _on_failure()
        self._group = Group(group).for_buffer(torch.device("cpu"), self._timeout)
        self._own_sizes = Sizes(
            as_size("the buffer's size", sizes.heap_bytes),
            as_size("the token limit", sizes.tokens),
            as_size("hidden", sizes.hidden),
            as_size("num_topk", sizes.topk),
        )
        self._largest_sizes: Sizes | None = None
        self._endpoints: Endpoints = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._destroyed, self._has_dispatched, self._is_suspended = False, False, False
        if self._is_newcomer:
            sizes, self._has_dispatched = rejoin(
                self._group.for_regroup(), self._endpoints, None, is_newcomer=True
            )
            self._largest_sizes = sizes and Sizes(*sizes)

    @classmethod
    def join(cls: type[_Self], group: AnyGroup, *arguments: Any, **options: Any) -> _Self:
        """The constructor of a process that replaces a lost one. DeepEP has no such call.

        It has the lost rank's number in `group`, whose other ranks call `regroup` or `resume`.
        """
        buffer = cls.__new__(cls)
        buffer._is_newcomer = True
        cls.__init__(buffer, group, *arguments, **options)
        return buffer

    def regroup(self, group: AnyGroup) -> None:
        """Starts afresh on a new group of all ranks, some of which may `join`. Not in DeepEP.

        Tensors and graphs stay valid, no rank stays masked, and handles end.
        """
        self._check_usable()
        self._rejoin(group)

    def suspend(self) -> None:
        """Gives the memory back, as `ferro_ep.Buffer.suspend` does. DeepEP has no such call."""
        self._check_usable()
        self._is_suspended = True
        try:
            # The heap's tensors are the likeliest cause of a refusal, which then changes nothing.
            for endpoint in sorted(self._endpoints, key=lambda it: not it.settings.heap_bytes):
                endpoint.engine.suspend(endpoint.group)
        except RankTimeoutError:
            raise
        except Error:
            # All ranks know of this failure, and carry on.
            for endpoint in self._endpoints:
                if endpoint.engine.is_suspended:
                    endpoint.engine.resume(endpoint.group)
            self._is_suspended = False
            raise

    def resume(self, group: AnyGroup = None) -> None:
        """Maps new memory at the old addresses, and regroups: by default, on the same group."""
        if self._destroyed or not self._is_suspended:
            raise InvalidArgumentError("the buffer is not suspended; suspend it first, or regroup")
        self._rejoin(self.group if group is None else group)
        self._is_suspended = False

    def _rejoin(self, group: AnyGroup) -> None:
        own, members = self._group, Group(group).like(self._group)
        if (members.rank, members.size) != (own.rank, own.size):
            raise InvalidArgumentError(
                f"this is rank {own.rank} of {own.size}, but rank {members.rank} of {members.size} "
                "in the new group; give every rank its old number"
            )
        state = self._largest_sizes, self._has_dispatched
        rejoin(members.for_regroup(), self._endpoints, state, is_newcomer=False)
        self.group, self._group = group, members

    def poll(self) -> None:
        """Raises a failure that earlier calls or graph replays have met. Local, and never waits.

        DeepEP has no such call. A failure that it has raised no longer ends the process.
        """
        for endpoint in self._endpoints:
            endpoint.engine.poll()

    def destroy(self) -> None:
        """Waits for all ranks, then frees the memory."""
        self._destroyed = True
        # The last comes first, since it may use the heap of an earlier one.
        while self._endpoints:
            self._endpoints.popitem()[0].close()

    def get_comm_stream(self) -> torch.cuda.Stream:
        """The stream of asynchronous calls on the current GPU."""
        if not torch.cuda.is_available():
            raise InvalidArgumentError("there is no GPU, and so no stream; CPU calls need none")
        return self._stream(torch.device("cuda", torch.cuda.current_device()))

    def _stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        return self._streams[device]

    def _schedule(self, device: torch.device, asynchronous: bool, *previous: AnyEvent) -> Schedule:
        stream = self._stream(device) if asynchronous and device.type == "cuda" else None
        return Schedule(stream, asynchronous, *previous)

    def _common_sizes(self, device: torch.device) -> Sizes:
        """The largest of each size on any rank. The first call is collective."""
        if self._largest_sizes is None:
            self._check_usable()
            group = self._group.for_buffer(device, self._timeout)
            sizes = group.all_gather_json(self._own_sizes, "a buffer's set-up or first dispatch")
            self._largest_sizes = Sizes(*map(max, zip(*sizes, strict=True)))
        return self._largest_sizes

    def _endpoint(self, x: Tensor, topk: int, tokens: int, decodes: bool) -> Endpoint:
        if not self._has_dispatched:
            # Frameworks replace a buffer that is too small, and drop it after making the next.
            release_dropped()
            self._has_dispatched = True
        return self._endpoint_that_fits(x.device, Limits(tokens, channels(x), topk), decodes)

    def _endpoint_that_fits(self, device: torch.device, limits: Limits, decodes: bool) -> Endpoint:
        alike = [
            it for it, kind in self._endpoints.items() if (kind, it.device) == (decodes, device)
        ]
        for endpoint in alike:
            if endpoint.limits.cover(limits):
                return endpoint
        if not decodes:
            # Shapes that take turns then need no engine each.
            limits = Limits(*map(max, zip(limits, *(it.limits for it in alike), strict=True)))
            # With no mode, a call that gives a small common limit still decodes fast.
            return self._set_up_with_heap(device, self._settings(limits, None), decodes)
        if (refusal := self._refusal_of_latency_mode(device, limits)) is None:
            return self._set_up(device, self._settings(limits, "latency"), decodes)
        endpoint = self._set_up_with_heap(device, self._settings(limits, "throughput"), decodes)
        message = f"these calls take the slower throughput protocol: {refusal}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
        return endpoint

    def _settings(self, limits: Limits, mode: Literal["throughput", "latency"] | None) -> Settings:
        """Those of an engine without a heap."""
        sizes = limits.tokens, round_up(limits.hidden, 8), max(limits.topk, LEAST_TOPK)
        return Settings(*sizes, mode, 0, self._timeout, on_failure=self._on_failure)

    def _refusal_of_latency_mode(self, device: torch.device, limits: Limits) -> str | None:
        try:
            _native.Config(self._settings(limits, "latency"), device).check_mode(self._group.size)
        except InvalidArgumentError as refusal:
            return str(refusal)
        return None

    def _set_up_with_heap(
        self, device: torch.device, settings: Settings, decodes: bool
    ) -> Endpoint:
        owners = (it for it in self._endpoints if it.device == device and it.settings.heap_bytes)
        if (owner := next(owners, None)) is not None:
            return self._set_up(device, settings, decodes, owner)
        heap_bytes = self._common_sizes(device).heap_bytes
        return self._set_up(device, replace(settings, heap_bytes=heap_bytes), decodes)

    def _set_up(
        self,
        device: torch.device,
        settings: Settings,
        decodes: bool,
        lender: Endpoint | None = None,
    ) -> Endpoint:
        self._check_usable()
        endpoint = Endpoint(self._group, device, settings, lender)
        self._endpoints[endpoint] = decodes
        return endpoint

    def _check_usable(self) -> None:
        if self._destroyed:
            raise InvalidArgumentError("the buffer is destroyed; create a new one")
        if self._is_suspended:
            raise InvalidArgumentError("the buffer is suspended; resume it first")

    def _local_experts(self, experts: int | None) -> int:
        local, rest = divmod(as_size("num_experts", experts), self._group.size)
        if rest or not local:
            raise InvalidArgumentError(
                f"num_experts is {experts}; use a positive multiple of the {self._group.size} ranks"
            )
        return local


def channels(x: Tensor) -> int:
    """A plain byte may hold two FP4 channels, which come back to combine as two elements."""
    return x.shape[1] * (2 if x.dtype == torch.uint8 else 1)


def default_timeout() -> float:
    text = os.environ.get("FERRO_EP_TIMEOUT", DEFAULT_TIMEOUT)
    try:
        return float(text)
    except ValueError:
        raise InvalidArgumentError(f"FERRO_EP_TIMEOUT is {text!r}; give it in seconds") from None


def _on_failure() -> Literal["exit", "log"]:
    """DeepEP traps on a failure, so callers that only replay graphs never look for one."""
    match os.environ.get("FERRO_EP_ON_FAILURE", "exit"):
        case "exit":
            return "exit"
        case "log":
            return "log"
        case other:
            raise InvalidArgumentError(f"FERRO_EP_ON_FAILURE is {other!r}; use 'exit' or 'log'")

"""Sets up the extension's engine, on which the native interface and the drop-in are built."""

import contextlib
import dataclasses
import datetime
import operator
import os
import warnings
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import torch

from ferro_ep import _native
from ferro_ep._group import DEFAULT_TIMEOUT, Group
from ferro_ep._shared_memory import heap_size
from ferro_ep._torch_compat import without_dispatch_modes
from ferro_ep.errors import Error, InvalidArgumentError, UnsupportedError

_MOST_SIZE = 1 << 48

_Self = TypeVar("_Self")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The Rust crate's `Config` gives most of these their meaning."""

    max_tokens: int
    hidden: int
    topk: int
    mode: Literal["throughput", "latency"] | None
    heap_bytes: int
    timeout: float | datetime.timedelta
    sms: int | None = None
    warps: int | None = None
    chunk_tokens: int | None = None
    lag: int | None = None
    handle: str | None = None
    # By default, `FERRO_EP_NETWORK` decides.
    network: str | None = None
    mask_missing: bool = False
    mask_with_any_handle: bool = False
    # The low-latency protocol does not use a heap, though other calls of such a buffer can.
    heap_in_latency_mode: bool = True
    on_failure: Literal["log", "exit"] = "log"
    topology: str = dataclasses.field(
        default_factory=lambda: os.getenv("FERRO_EP_TOPOLOGY", "auto")
    )


class Shape(NamedTuple):
    """What the ranks' plans have in common."""

    experts: int
    topk: int
    expert_major: bool = False
    alignment: int = 1
    capacity: int | None = None
    zeroes_padding: bool = True
    # The most tokens of any rank, if that is below the engine's limit.
    common_tokens: int | None = None


class OnePerRank:
    """Only all ranks together can make another such object, so a copy is the object itself."""

    def __copy__(self: _Self) -> _Self:
        return self

    def __deepcopy__(self: _Self, memo: object) -> _Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a buffer, plan or handle cannot be pickled, since it belongs to running ranks; "
            "save the module's state_dict, and create a new buffer when you load it"
        )


def open_engine(
    group: Group,
    device: torch.device,
    settings: Settings,
    shape: Shape | None = None,
    place: tuple[int, int] | None = None,
) -> tuple[_native.Engine, Group]:
    """Collective. Returns the engine, and the group with its device and deadline.

    A `shape` that the engine would refuse is refused now, while all ranks can still be told.
    With a `place`, which is a rank and the number of ranks, the engine joins a buffer.
    """
    with refusing_together(group, settings.timeout):
        settings = dataclasses.replace(
            settings,
            max_tokens=as_size("max_tokens", settings.max_tokens),
            hidden=as_size("hidden", settings.hidden),
            topk=as_size("topk", settings.topk),
            heap_bytes=heap_size(as_size("heap_bytes", settings.heap_bytes)),
            sms=_size_or_none("sms", settings.sms),
            warps=_size_or_none("warps", settings.warps),
            chunk_tokens=_size_or_none("chunk_tokens", settings.chunk_tokens),
            lag=_size_or_none("lag", settings.lag),
            timeout=as_seconds(settings.timeout),
            mode=None if settings.mode is None else str(settings.mode),  # type: ignore[arg-type]
            handle=None if settings.handle is None else str(settings.handle),
            network=_network(settings.network),
        )
        if device.type not in ("cpu", "cuda"):
            raise InvalidArgumentError(f"the device is {device}; use a CPU or CUDA device")
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise InvalidArgumentError(
                "a buffer cannot be set up during a graph capture; run the step once before it"
            )
        config = _native.Config(settings, device)
        if shape is not None:
            config.check(shape, group.size if place is None else place[1])
    group = group.for_buffer(device, as_seconds(settings.timeout))
    # A mode that recorded set-up, as selective checkpointing does, would expect it to be repeated.
    with without_dispatch_modes():
        release_dropped()
        engine = _native.Engine(group if place is None else group.for_regroup(), config, place)
    for warning in engine.warnings:
        warnings.warn(warning, RuntimeWarning, stacklevel=3)
    return engine, group


def _size_or_none(name: str, value: int | None) -> int | None:
    return None if value is None else as_size(name, value)


def _network(given: object) -> str | None:
    """The engine's name for the network, which is `None` for "auto"."""
    name, value = "network", given
    if given is None:
        name, value = "FERRO_EP_NETWORK", os.getenv("FERRO_EP_NETWORK") or "auto"
    if value not in ("auto", "libfabric", "verbs", "group"):
        raise InvalidArgumentError(f"{name} is {value!r}; use auto, libfabric, verbs or group")
    return None if value == "auto" else str(value)


@contextlib.contextmanager
def refusing_together(group: Group, timeout: object) -> Iterator[None]:
    """Passes a refusal of this rank's settings on to the ranks that wait for it in set-up."""
    try:
        yield
    except Exception as refusal:
        try:
            seconds = as_seconds(timeout)
        except InvalidArgumentError:
            seconds = DEFAULT_TIMEOUT
        # Whatever has become of the others, this rank's own error says the most.
        with contextlib.suppress(Error), without_dispatch_modes():
            _native.refuse(group.for_buffer(torch.device("cpu"), seconds), str(refusal))
        raise


def release_dropped() -> None:
    """Frees the GPU memory of buffers that were garbage-collected without `close`.

    It waits for the GPU. Creating a buffer does this too. During a capture, and while a thread is
    inside `shared_memory()`, it does nothing.
    """
    _native.release_dropped()


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The device as its tensors report it."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidArgumentError(f"the device is {device!r}; use a CPU or CUDA device") from error
    if device.type != "cuda":
        return torch.device(device.type)
    if not torch.cuda.is_available():
        raise InvalidArgumentError("PyTorch sees no GPU; check the driver, or use device='cpu'")
    # The extension reads the current device and stream, for which CUDA must be initialised.
    torch.cuda.init()
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def as_size(name: str, value: Any) -> int:
    """Takes any kind of integer, such as NumPy's."""
    with contextlib.suppress(TypeError):
        if 0 <= (size := operator.index(value)) < _MOST_SIZE:
            return size
    raise InvalidArgumentError(f"{name} is {value!r}; use an integer from 0 to 2**48")


def as_seconds(timeout: Any) -> float:
    """Takes a number or a `timedelta`. An infinite timeout becomes the longest one."""
    with contextlib.suppress(TypeError):
        seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
        if seconds > 0:
            return float(min(seconds, _native.MAX_TIMEOUT))
    raise InvalidArgumentError(f"the timeout is {timeout!r}; use a timedelta or seconds above zero")

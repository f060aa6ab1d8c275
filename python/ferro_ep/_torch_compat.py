"""Every private symbol of PyTorch that the package and its extension use.

A new release of PyTorch that breaks the package should need changes only here. This module imports
nothing from the package.
"""

import ctypes
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._library.effects import EffectType
from torch.autograd import forward_ad
from torch.autograd.function import Function
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

InferenceMode = torch._C._InferenceMode
without_dispatch_modes = _disable_current_modes
in_func_transform = _are_functorch_transforms_active

# A PyTorch that was built without CUDA lacks these, and they are called only for CUDA tensors.
_cuda = functools.partial(getattr, torch._C)
current_gpu: Any = _cuda("_cuda_getDevice", None)
current_raw_stream: Any = _cuda("_cuda_getCurrentRawStream", None)
is_capturing: Any = _cuda("_cuda_isCurrentStreamCapturing", None)
memory_fraction: Any = _cuda("_cuda_getMemoryFraction", None)
# The steps of `torch.cuda.use_mem_pool`, which costs several times as much.
begin_allocating_to_pool: Any = _cuda("_cuda_beginAllocateCurrentThreadToPool", None)
end_allocating_to_pool: Any = _cuda("_cuda_endAllocateToPool", None)
release_pool: Any = _cuda("_cuda_releasePool", None)


def is_plain_eager() -> bool:
    """Whether neither a tracer, a dispatch mode nor forward-mode AD follows operations."""
    return not (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
        or _is_tracing()
    )


def in_dispatch_mode() -> bool:
    return _len_torch_dispatch_stack() > 0


def has_saved_tensor_hooks() -> bool:
    """Whether activation checkpointing, for example, takes the tensors that autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_traced(tensor: object) -> bool:
    """Whether the tensor has no values, or is being recorded by the compiler or `make_fx`."""
    if torch.compiler.is_compiling():
        return True
    keys = torch._C._TorchDispatchModeKey
    modes = (torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY))
    return isinstance(tensor, torch._subclasses.FakeTensor) or any(modes)


def has_own_dispatch(tensor: object) -> bool:
    """Whether it is of a subclass that implements operators itself, as a fake tensor does."""
    return isinstance(tensor, Tensor) and torch._C._dispatch_keys(tensor).has(
        torch._C.DispatchKey.Python
    )


def is_zero_tensor(tensor: object) -> bool:
    """Whether it stands for zeros and has no memory, as the gradient of `torch.sgn` does."""
    return isinstance(tensor, Tensor) and tensor._is_zerotensor()


def awaited(tensor: Tensor) -> Tensor:
    """The result of a functional collective, once the current stream waits for it."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    if not isinstance(tensor, AsyncCollectiveTensor):
        return tensor
    # An operator gives the plain tensor and keeps the gradient, which `wait` would cut off.
    result: Tensor = tensor.clone() if tensor.requires_grad else tensor.trigger_wait()
    return result


def version(tensor: Tensor) -> int | None:
    """A count of the changes made in place. An inference tensor has none."""
    return None if tensor.is_inference() else tensor._version


def bare_apply(function: type[Function]) -> Callable[..., Any]:
    """`function.apply` without its Python part, which is slow and serves only `torch.func`."""
    return super(Function, function).apply  # type: ignore[misc, no-any-return]


def declare_side_effect(operator: str, library: torch.library.Library) -> None:
    """Keeps the compiler from removing the calls of an operator."""
    torch.library._register_effectful_op(operator, EffectType.ORDERED, lib=library)


def direct_allocator(device: torch.device) -> Any:
    """What Inductor's code allocates with, if this PyTorch has it: `(shape, strides, dtype)`."""
    guards = getattr(torch._C._dynamo, "guards", None)
    return getattr(guards, f"_empty_strided_{device.type}", None)


def describe_current_stream(gpu: int) -> tuple[torch.cuda.Stream, int | None]:
    """The stream and, if it is an external one, the handle of a stream that PyTorch owns."""
    stream = torch.cuda.current_stream(gpu)
    # PyTorch numbers an external stream by its handle, and the default stream with 0.
    is_external = stream.stream_id == stream.cuda_stream != 0
    return stream, torch.cuda.Stream(gpu).cuda_stream if is_external else None


def new_pool(gpu: int, library: str) -> Any:
    """A `torch.cuda.MemPool` whose segments come from the extension in the file `library`."""
    with torch.cuda.device(gpu):
        return torch.cuda.MemPool(_pluggable_allocator(library).allocator())


@functools.cache
def _pluggable_allocator(library: str) -> Any:
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        library, "ferro_ep_torch_allocate", "ferro_ep_torch_free"
    )
    # Segments point to it without owning it, and may be freed while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(allocator))
    return allocator


def exclude_from_ddp(model: torch.nn.Module, parameters: list[torch.nn.Parameter]) -> None:
    """Adds to what `DistributedDataParallel(model)` neither broadcasts nor reduces."""
    excluded = set(parameters)
    named = model.named_parameters(remove_duplicate=False)
    names = [name for name, parameter in named if parameter in excluded]
    # Its reducer puts a dot before the names of the root's own parameters.
    names += [f".{name}" for name in names if "." not in name]
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    )


def backend_name(group: dist.ProcessGroup, device_type: str) -> str | None:
    """The backend that a group uses for a type of device, such as "nccl"."""
    try:
        backend: Any = group._get_backend(torch.device(device_type))
    except RuntimeError:
        return None
    return str(backend.name())


def new_nccl_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """An NCCL communicator that no process group owns."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def batch_send_recv(
    backend: Any, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]
) -> Any:
    """`batch_isend_irecv` for such a backend. Each tensor follows its peer."""
    backend._start_coalescing()
    for call, messages in ((backend.recv, receives), (backend.send, sends)):
        for peer, tensor in messages:
            call([tensor], peer, 0)
    return backend._end_coalescing()

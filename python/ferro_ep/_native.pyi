from collections.abc import Callable
from typing import Literal, TypeAlias, final

from torch import Tensor, device, dtype

from ferro_ep._engine import Settings
from ferro_ep._group import Group

_Rule: TypeAlias = Literal["plain", "weighted", "unsummed", "rank_order"]

@final
class Allocator:
    def __new__(cls, device: device) -> Allocator: ...
    def vector(self, length: int, dtype: dtype) -> Tensor: ...
    def matrix(self, rows: int, columns: int, dtype: dtype) -> Tensor: ...

@final
class Block:
    @property
    def address(self) -> int: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Engine:
    def __new__(
        cls,
        group: Group,
        settings: Settings,
        device: device,
        current_stream: Callable[[], int] | None,
    ) -> Engine: ...
    def close(self, group: Group) -> None: ...
    def abandon(self) -> None: ...
    def synchronize(self) -> None: ...
    def poll(self) -> None: ...
    def set_sms(self, sms: int) -> None: ...
    def domains(self) -> list[int]: ...
    def counters(self) -> tuple[list[int], list[float], int, int]: ...
    def mask(self, rank: int) -> None: ...
    def masked_ranks(self) -> list[int]: ...
    def copy_masks(self, out: Tensor) -> None: ...
    def regroup(self, group: Group) -> None: ...
    def allocate(self, bytes: int) -> Block | None: ...

@final
class Spec:
    def __new__(
        cls,
        engine: Engine,
        *,
        experts: int,
        topk: int,
        expert_major: bool,
        alignment: int = 1,
        capacity: int | None = None,
        tokens: int,
        rows: int | None,
    ) -> Spec: ...
    @property
    def bytes(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def topk(self) -> int: ...
    @property
    def expert_major(self) -> bool: ...
    @property
    def experts(self) -> tuple[int, int]: ...
    def part(self, name: str) -> tuple[int, int]: ...

@final
class Plan:
    def __new__(
        cls, engine: Engine, spec: Spec, tokens: int, memory: Tensor | None = None
    ) -> Plan: ...
    @property
    def spec(self) -> Spec: ...
    @property
    def memory(self) -> Tensor: ...
    @property
    def tokens(self) -> int: ...

@final
class Kernel:
    def __new__(cls, ordinal: int, name: str) -> Kernel: ...
    def launch(
        self,
        stream: int,
        threads: int,
        arguments: tuple[int, ...],
        shared_bytes: int = 0,
        zero: tuple[int, int] | None = None,
    ) -> None: ...

@final
class Pending:
    def finish(self, engine: Engine) -> None: ...

def route(engine: Engine, plan: Plan, topk_idx: Tensor, weights: Tensor | None) -> None: ...
def dispatch(
    engine: Engine,
    plan: Plan,
    topk_idx: Tensor | None,
    weights: Tensor | None,
    x: Tensor,
    out: Tensor,
    scales: Tensor | None = None,
    out_scales: Tensor | None = None,
    quantize: str | None = None,
    by_expert: bool = False,
    split: bool = False,
) -> Pending | None: ...
def combine(
    engine: Engine,
    plan: Plan,
    rows: Tensor,
    out: Tensor,
    rule: _Rule,
    weights: Tensor | None = None,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
    split: bool = False,
) -> Pending | None: ...
def combine_backward(
    engine: Engine, plan: Plan, grad: Tensor, rows: Tensor, grad_rows: Tensor, grad_weights: Tensor
) -> None: ...
def combine_weights(engine: Engine, plan: Plan, weights: Tensor, out: Tensor) -> None: ...
def whole_dispatch(
    engine: Engine,
    spec: Spec,
    x: Tensor,
    topk_idx: Tensor,
    weights: Tensor | None,
    rows: int,
    shared: Callable[[int, int, dtype], Tensor] | None,
    quantize: str | None,
) -> tuple[Tensor, Tensor | None, Tensor, int]: ...
def whole_combine(
    engine: Engine, spec: Spec, rows: Tensor, memory: Tensor, tokens: int, weighted: bool
) -> Tensor: ...

"""The steps from which DeepEP's dispatch and combine are made."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._engine import OnePerRank, Settings, Shape, open_engine
from ferro_ep._group import Group
from ferro_ep._shared_memory import round_up
from ferro_ep._tensors import check_tensor
from ferro_ep._torch_compat import current_raw_stream, is_capturing, without_dispatch_modes
from ferro_ep.deep_ep._tables import copy_tables, table_kernels
from ferro_ep.errors import ExpertIdError, InvalidArgumentError

if TYPE_CHECKING:
    from ferro_ep._native import _Rule

_Result = TypeVar("_Result")


@dataclasses.dataclass
class Route:
    """A routed plan: what a handle needs to repeat a dispatch or to combine."""

    endpoint: "Endpoint"
    plan: _native.Plan
    rows: int
    # Slots by local expert, if the host waited for them.
    counts: list[int] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Route":
        """Nothing changes a routed plan, so copies of a handle share it."""
        return self

    def expert_counts(self) -> Tensor:
        """A view of the slots by local expert, on the device."""
        return self.plan.memory[self.plan.layout.expert_counts]

    def use(self) -> None:
        """Tells the allocator that the current stream reads the plan's tables.

        The engine's own calls do that themselves.
        """
        if self.endpoint.is_cuda:
            self.plan.memory.record_stream(self.endpoint.stream())


class Limits(NamedTuple):
    """The most that a call may have of each."""

    tokens: int
    hidden: int
    topk: int

    def cover(self, call: "Limits") -> bool:
        return call.tokens <= self.tokens and call.hidden <= self.hidden and call.topk <= self.topk


class Sent(NamedTuple):
    x: Tensor
    scales: Tensor | None
    topk_idx: Tensor
    weights: Tensor | None
    # Whether the plan's ids and weights are wanted.
    tables: tuple[bool, bool] = (False, False)


class Received(NamedTuple):
    x: Tensor
    scales: Tensor | None
    topk_idx: Tensor | None
    weights: Tensor | None


class Endpoint(OnePerRank):
    """An engine of a buffer, with the group and the settings that it was set up with."""

    def __init__(
        self,
        group: Group,
        device: torch.device,
        settings: Settings,
        lender: "Endpoint | None" = None,
        joins: bool = False,
    ) -> None:
        """With a `lender`, it uses that one's heap, and must be closed first."""
        place = (group.rank, group.size) if joins else None
        self.engine, self.group = open_engine(group, device, settings, place=place)
        self.lender = lender
        self._borrow_heap()
        if device.type == "cuda":
            # Loading them later would wait for this rank's kernels, which may wait for a peer.
            table_kernels(device)
        self.settings, self.device, self.is_cuda = settings, device, device.type == "cuda"
        self.limits = Limits(settings.max_tokens, settings.hidden, settings.topk)
        self._streams: dict[int, torch.cuda.Stream] = {}

    def close(self) -> None:
        self.engine.close(self.group)

    def rejoin(self, group: Group, has_newcomers: bool) -> None:
        """Regroups or resumes. Newcomers meanwhile make an endpoint that `joins`."""
        group = group.like(self.group)
        (self.engine.resume if self.engine.is_suspended else self.engine.regroup)(
            group.for_regroup()
        )
        self.group = group
        if has_newcomers:
            self._borrow_heap()

    def _borrow_heap(self) -> None:
        if self.lender is not None:
            with without_dispatch_modes():
                self.engine.borrow_heap(self.group, self.lender.engine)

    def is_capturing(self) -> bool:
        return self.is_cuda and is_capturing()

    def dispatch(
        self, shape: Shape, sent: Sent, rows: int | None, column_major: bool = False
    ) -> tuple[Route, Received]:
        """Routes and sends. Without `rows` it waits for the count. A bad id is held back."""
        x, scales, topk_idx, weights, tables = sent
        layout = _native.PlanLayout(self.engine, shape, topk_idx.shape[0], rows)
        if rows is not None:
            out, out_scales, plan, _ = _native.dispatch(
                layout, x, topk_idx, weights, rows, scales, None, column_major
            )
        elif self.is_capturing():
            raise InvalidArgumentError(
                "this dispatch waits for the GPU, which a graph cannot capture; "
                "pass do_cpu_sync=False, or num_worst_tokens in V1"
            )
        else:
            # A plan for the worst case of this engine's token limit would be far too large.
            out, out_scales, plan = _native.dispatch_exact(
                layout, x, topk_idx, weights, scales, column_major, fits_plan=True
            )
        route = Route(self, plan, out.shape[0], plan.counts)
        out_ids, out_weights, _ = copy_tables(plan, route.rows, *tables)
        return route, Received(out, out_scales, out_ids, out_weights)

    def unless_bad_id(self, result: _Result) -> _Result:
        """Returns a dispatch's result, or raises the bad id that was held back, with the result."""
        try:
            self.engine.raise_bad_id()
        except ExpertIdError as error:
            error.result = result
            raise
        return result

    def redispatch(
        self, route: Route, x: Tensor, scales: Tensor | None, column_major: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return _native.dispatch_planned(route.plan, x, route.rows, scales, column_major)

    def combine(
        self,
        route: Route,
        rows: Tensor,
        rule: "_Rule",
        biases: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> Tensor:
        check_tensor("x", rows, self.device, (route.rows, None))
        return _native.combine(route.plan, rows, rule, None, biases)[0]

    def as_rows(self, weights: Tensor) -> Tensor:
        """Weights as float32 rows, padded so that they can travel like tokens."""
        rows, topk = weights.shape
        columns = round_up(topk, _native.ROW_ALIGNMENT // 4)
        padded = self.engine.empty_shared(rows, columns, torch.float32)
        padded[:, :topk] = weights.detach()
        return padded

    def stream(self) -> torch.cuda.Stream:
        """The current stream. Asking PyTorch costs as much as launching a kernel."""
        raw = current_raw_stream(self.device.index)
        if raw not in self._streams:
            self._streams[raw] = torch.cuda.current_stream(self.device)
        return self._streams[raw]

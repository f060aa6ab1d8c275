"""The steps from which DeepEP's dispatch and combine are made."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ferro_ep import _native
from ferro_ep._engine import ROW_ALIGNMENT, Engine, Settings, check_tensor, table
from ferro_ep._group import Group
from ferro_ep._heap import round_up
from ferro_ep.deep_ep._tables import copy_head, copy_tables
from ferro_ep.errors import InvalidArgumentError, RowBudgetError

if TYPE_CHECKING:
    from ferro_ep._native import _Rule

_MOST_SCALE_BYTES = 14336
_MOST_SPECS = 256


class Shape(NamedTuple):
    experts: int
    topk: int
    expert_major: bool = False
    alignment: int = 1
    capacity: int | None = None


@dataclasses.dataclass
class Route:
    """A routed plan: what a handle needs to repeat a dispatch or to combine."""

    exchange: "Exchange"
    plan: _native.Plan
    rows: int
    # Slots by local expert, if the host waited for them.
    counts: list[int] | None = None

    def table(self, name: str) -> Tensor:
        return table(self.plan, name)

    def use(self) -> None:
        """Tells the allocator of the current stream: the caller cannot, as the plan is private."""
        if self.exchange.is_cuda:
            self.plan.memory.record_stream(self.exchange.stream())


class Sent(NamedTuple):
    x: Tensor
    scales: Tensor | None
    topk_idx: Tensor
    weights: Tensor | None
    # Whether the plan's ids and weights are wanted.
    tables: tuple[bool, bool]


class Received(NamedTuple):
    x: Tensor
    scales: Tensor | None
    topk_idx: Tensor | None
    weights: Tensor | None


class Exchange(Engine):
    def __init__(self, group: Group, device: torch.device, settings: Settings) -> None:
        super().__init__(group, device, settings)
        self._specs: dict[tuple[Shape, int, int | None], _native.Spec] = {}
        # By layout, rows that will probably do for the next call.
        self._guesses = {False: 0, True: 0}
        # Where the start of a plan lands, with its counts, and the event after which it is there.
        self._heads: dict[int, Tensor] = {}
        self._routed = torch.cuda.Event() if self.is_cuda else None
        self._streams: dict[int, torch.cuda.Stream] = {}

    def plan(self, shape: Shape, tokens: int, rows: int | None) -> _native.Plan:
        spec = self._specs.get((shape, tokens, rows))
        if spec is None:
            if len(self._specs) == _MOST_SPECS:
                self._specs.clear()
            spec = _native.Spec(self.native, **shape._asdict(), tokens=tokens, rows=rows)
            self._specs[shape, tokens, rows] = spec
        return _native.Plan(self.native, spec, tokens)

    def dispatch(
        self, shape: Shape, sent: Sent, rows: int | None, column_major: bool = False
    ) -> tuple[Route, Received]:
        """Routes and sends. Without `rows` it waits for the count. Then release `bad_ids`."""
        x, scales, topk_idx, weights, tables = sent
        self._check_scales(scales, x.shape[0])
        if rows is None:
            route, received = self._dispatch_exactly(shape, sent)
            if column_major and received.scales is not None:
                scales = self._column_major(route.rows, received.scales).copy_(received.scales)
                received = received._replace(scales=scales)
            return route, received
        plan = self.plan(shape, topk_idx.shape[0], rows)
        out, out_scales = self._outputs(rows, x, scales, column_major)
        arguments = (self.native, plan, topk_idx, weights, x, out, scales, out_scales)
        self.bad_ids.hold(_native.dispatch, *arguments)
        return Route(self, plan, rows), Received(out, out_scales, *copy_tables(plan, rows, *tables))

    def redispatch(
        self, route: Route, x: Tensor, scales: Tensor | None, column_major: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        self._check_scales(scales, x.shape[0])
        route.use()
        out, out_scales = self._outputs(route.rows, x, scales, column_major)
        _native.dispatch(self.native, route.plan, None, None, x, out, scales, out_scales)
        return out, out_scales

    def combine(
        self,
        route: Route,
        rows: Tensor,
        rule: "_Rule",
        biases: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> Tensor:
        check_tensor("x", rows, self.device, (route.rows, None))
        route.use()
        out = self.empty(route.plan.tokens, rows.shape[1], rows.dtype)
        _native.combine(self.native, route.plan, rows, out, rule, None, biases)
        return out

    def as_rows(self, weights: Tensor) -> Tensor:
        """float32 weights, padded so that they can travel as a payload."""
        rows, topk = weights.shape
        padded = self.heap.empty(rows, round_up(topk, ROW_ALIGNMENT // 4), torch.float32)
        padded[:, :topk] = weights
        return padded

    def _dispatch_exactly(self, shape: Shape, sent: Sent) -> tuple[Route, Received]:
        """Sends into a guessed room at once, so that the GPU does not idle while the host counts.

        If any rank guessed too little, no row moves and every rank sees it, so all try again.
        """
        if self.is_capturing():
            raise InvalidArgumentError(
                "this dispatch waits for the GPU, which a graph cannot capture; "
                "pass do_cpu_sync=False, or num_worst_tokens in V1"
            )
        tokens = sent.topk_idx.shape[0]
        self.check_rows(sent.x, tokens)
        room = guess = self._guesses[shape.expert_major]
        while True:
            plan = self.plan(shape, tokens, room)
            try:
                route, received = self._attempt(plan, sent, room)
                break
            except RowBudgetError:
                # Otherwise it is an earlier call's.
                if not table(plan, "overflow").item():
                    raise
                room = int(table(plan, "row_count"))
        self._guesses[shape.expert_major] = max(route.rows * 9 // 8, guess * 31 // 32)
        return route, received

    def _attempt(self, plan: _native.Plan, sent: Sent, room: int) -> tuple[Route, Received]:
        x, scales, topk_idx, weights, tables = sent
        head, outputs = self._head(plan.spec), self._outputs(room, x, scales, False)
        self.bad_ids.hold(_native.route, self.native, plan, topk_idx, weights)
        copy_head(plan, head)
        if self._routed is not None:
            self._routed.record(self.stream())
        _native.dispatch(self.native, plan, None, None, x, outputs[0], scales, outputs[1])

        rows, overflow, counts = self._read_counts(plan.spec, head)
        # After an overflow both kernels report it, so the second must be awaited too.
        self.bad_ids.hold(self.native.synchronize if overflow else self.native.poll)
        for tensor in outputs:
            if tensor is not None:
                tensor.resize_(rows, tensor.shape[1])
        # Not earlier: so wide a grid just before dispatch slows it where ranks share a GPU.
        return Route(self, plan, rows, counts), Received(
            *outputs, *copy_tables(plan, rows, *tables)
        )

    def _head(self, spec: _native.Spec) -> Tensor:
        start, experts = spec.part("counts")
        words = start // 4 + experts
        if words not in self._heads:
            # It must stay writable after a first call in inference mode.
            with torch.inference_mode(False):
                self._heads[words] = torch.empty(
                    words, dtype=torch.int32, device="cpu", pin_memory=self.is_cuda
                )
        return self._heads[words]

    def _read_counts(self, spec: _native.Spec, head: Tensor) -> tuple[int, int, list[int]]:
        rows, overflow = spec.part("row_count")[0] // 4, spec.part("overflow")[0] // 4
        counts = spec.part("counts")[0] // 4
        if self._routed is not None:
            self._routed.synchronize()
        words = head.tolist()
        return words[rows], words[overflow], words[counts:]

    def stream(self) -> torch.cuda.Stream:
        """The current stream. Asking PyTorch costs as much as launching a kernel."""
        raw = torch._C._cuda_getCurrentRawStream(self.device.index)
        if raw not in self._streams:
            self._streams[raw] = torch.cuda.current_stream(self.device)
        return self._streams[raw]

    def _outputs(
        self, rows: int, x: Tensor, scales: Tensor | None, column_major: bool
    ) -> tuple[Tensor, Tensor | None]:
        out = self.heap.empty(rows, x.shape[1], x.dtype)
        if scales is None:
            return out, None
        if column_major:
            return out, self._column_major(rows, scales)
        return out, self.heap.empty(rows, scales.shape[1], scales.dtype)

    def _column_major(self, rows: int, like: Tensor) -> Tensor:
        pitch = round_up(rows, ROW_ALIGNMENT // like.element_size())
        return self.empty(like.shape[1], pitch, like.dtype).t()[:rows]

    def _check_scales(self, scales: Tensor | None, tokens: int) -> None:
        if scales is None:
            return
        types = (torch.float32, torch.int32, torch.uint8, torch.float8_e8m0fnu, torch.float8_e4m3fn)
        check_tensor("the scales", scales, self.device, (tokens, None), types)
        if not 0 < scales.shape[1] * scales.element_size() <= _MOST_SCALE_BYTES:
            raise InvalidArgumentError(
                f"a token has {scales.shape[1]} scales; give it 1 to {_MOST_SCALE_BYTES} bytes"
            )

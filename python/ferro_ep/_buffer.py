"""The native interface."""

import contextlib
import dataclasses
import datetime
import functools
from contextlib import AbstractContextManager
from typing import Literal, TypeAlias

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from ferro_ep import _autograd, _calls, _native, _operators, _overflow, _pending, _torch_compat
from ferro_ep._arguments import Scaling, as_place, as_scaling, detached, must_be_operator, unwrap
from ferro_ep._calls import EXACT
from ferro_ep._engine import (
    Settings,
    Shape,
    as_size,
    open_engine,
    refusing_together,
    resolve_device,
)
from ferro_ep._group import AnyGroup, Group
from ferro_ep._membership import Member
from ferro_ep._pending import Pending
from ferro_ep._plan import Plan
from ferro_ep._shared_memory import AllocatingInHeap
from ferro_ep._tensors import local, matrix_shape, refuse_transforms
from ferro_ep._torch_compat import in_func_transform, is_plain_eager, is_traced
from ferro_ep.errors import InvalidArgumentError

# The default heap holds so many bfloat16 outputs of an evenly routed batch.
_HEAP_OUTPUTS = 4
# Rows that wait for the backward pass may hold this much spare storage, or half their own size.
_MOST_SPARE_BYTES = 16 << 20
# Most calls are eager and have tensors of no subclass, and go straight to the extension.
_PLAIN = (Tensor, type(None))

_FOREIGN_PLAN = "the plan is not this buffer's; pass one from its dispatch"
_NO_GRADIENT = (
    "quantized rows have no gradient; pass x.detach(), and give x its gradient through "
    "plan.placeholder(x)"
)
_ONLY_FOR_INFERENCE = (
    "as_fp8 and when_produced have no gradient and cannot be traced; "
    "use them in eager mode, under torch.no_grad()"
)

ScaleFormat: TypeAlias = Literal["float32", "power_of_two", "ue8m0", "mxfp8", "nvfp4"]
# The counters, the rows of a block, and the threshold.
Produced: TypeAlias = tuple[Tensor, int, int]


@dataclasses.dataclass(frozen=True)
class Counters:
    """One rank's sums over a buffer's life, replays of graphs included.

    Attributes:
        rows_by_expert: The slots that were routed to each of `local_experts`.
        waited_by_peer: The seconds for which each rank held up this rank's calls.
        remote_bytes: Rows and scales read from or written to other ranks of this NVLink domain.
        network_bytes: Rows and scales sent to other domains.
    """

    rows_by_expert: list[int]
    waited_by_peer: list[float]
    remote_bytes: int
    network_bytes: int


class Buffer(Member):
    """One rank's end of an expert group.

    Creating and closing it, dispatch, combine and their backward passes are collective: all ranks
    make them in the same order. On a GPU the calls follow the current stream. A copy of a buffer
    is the buffer itself, so a module that holds one can be deep-copied.

    Args:
        group: A torch process group of any backend, or an mpi4py communicator. By default,
            torch's default group.
        max_tokens: The most tokens that a rank dispatches at once.
        hidden: The most channels of a token. A multiple of 8.
        topk: The experts that a token names.
        experts: The experts of all ranks together. Each rank has a consecutive share.
        device: By default the current GPU, or the CPU if there is none.
        layout: A row for each slot, ordered by expert; or a compact one for each token and rank.
        expert_alignment: Pads each expert's rows with zeros to a multiple of this.
        max_rows: Gives dispatch's output so many rows, so that it never waits for the GPU.
        mode: The protocol. By default, latency for up to 256 tokens.
        heap_bytes: The size of the shared heap. By default it holds four evenly routed bfloat16
            outputs, and is empty in latency mode.
        sms: The most SMs that the kernels hold. By default 16.
        warps, chunk_tokens, lag: Tune the throughput protocol, as `ferro-ep bench` suggests.
        timeout: The deadline of every wait for another rank: seconds, or a `timedelta`.
        handle: How memory is shared. By default, by the kind that joins the most ranks.
        network: What carries rows between NVLink domains. By default the variable
            `FERRO_EP_NETWORK` says, or else "auto" takes the best that works.
        mask_missing: Masks a rank that misses the deadline, and carries on. Latency mode only.
        join: `(rank, ranks)` makes this process that rank of so many. The group's other ranks call
            `regroup` or `resume` on the buffer that they have, whose settings must be the same.
            If all give `join`, they create a buffer whose other ranks are absent, and masked.
    """

    def __init__(
        self,
        group: AnyGroup = None,
        *,
        max_tokens: int,
        hidden: int,
        topk: int,
        experts: int,
        device: torch.device | str | int | None = None,
        layout: Literal["expert_major", "compact"] = "expert_major",
        expert_alignment: int = 1,
        max_rows: int | None = None,
        mode: Literal["throughput", "latency"] | None = None,
        heap_bytes: int | None = None,
        sms: int | None = None,
        warps: int | None = None,
        chunk_tokens: int | None = None,
        lag: int | None = None,
        timeout: float | datetime.timedelta = 100.0,
        handle: Literal["fabric", "fd", "legacy"] | None = None,
        network: Literal["auto", "libfabric", "verbs", "group"] | None = None,
        mask_missing: bool = False,
        join: tuple[int, int] | None = None,
    ) -> None:
        ranks = Group(group)
        with refusing_together(ranks, timeout):
            device = resolve_device(device)
            max_tokens, hidden = as_size("max_tokens", max_tokens), as_size("hidden", hidden)
            experts, topk = as_size("experts", experts), as_size("topk", topk)
            if layout not in ("expert_major", "compact"):
                raise InvalidArgumentError(f"the layout is {layout!r}; use expert_major or compact")
            alignment = as_size("expert_alignment", expert_alignment)
            shape = Shape(experts, topk, layout == "expert_major", alignment)
            max_rows = None if max_rows is None else as_size("max_rows", max_rows)
            place = None if join is None else as_place(join)
        default_heap = _HEAP_OUTPUTS * max_tokens * topk * hidden * 2
        settings = Settings(
            max_tokens=max_tokens,
            hidden=hidden,
            topk=topk,
            mode=mode,
            heap_bytes=default_heap if heap_bytes is None else heap_bytes,
            heap_in_latency_mode=heap_bytes is not None,
            timeout=timeout,
            sms=sms,
            warps=warps,
            chunk_tokens=chunk_tokens,
            lag=lag,
            handle=handle,
            network=network,
            mask_missing=bool(mask_missing),
        )
        super().__init__(*open_engine(ranks, device, settings, shape, place))
        self._device, self._shape, self._max_tokens = device, shape, max_tokens
        # The backward pass finds the padding by the plan's tables. NumPy could change those with
        # no trace in their version, so the caller gets copies.
        self._copies_tables = device.type == "cpu" and shape.alignment > 1
        self._trials: _overflow.Trials | None = None
        self._plan_for(max_rows)

    def _plan_for(self, max_rows: int | None) -> None:
        """Sets the row budget. It may change only before the first call."""
        shape, max_tokens = self._shape, self._max_tokens
        self._layout = plans = _native.PlanLayout(self._engine, shape, max_tokens, max_rows)
        # The rest are plain values, which torch.compile can read.
        self._local_experts = range(*plans.local_experts)
        self._key, self._plan_words, self._topk = _calls.register(plans), plans.words, shape.topk
        self._rows = plans.max_rows if max_rows is None else max_rows
        self._waits = max_rows is None
        self._offsets, self._counts = plans.expert_offsets, plans.expert_counts
        self._overflow = plans.overflow
        self._row_ids, self._row_weights = plans.topk_idx or slice(0), plans.weights
        self._is_compact, self._is_latency = not shape.expert_major, self._engine.is_latency_mode
        self._can_overflow = max_rows is not None
        if max_rows is not None:
            self._trials = _overflow.Trials(self._key, self._engine, shape, max_tokens, max_rows)

    @property
    def device(self) -> torch.device:
        """Where all tensors of its calls lie."""
        return self._device

    @property
    def local_experts(self) -> range:
        """The experts of this rank."""
        return self._local_experts

    @property
    def domains(self) -> list[int]:
        """Each rank's NVLink domain."""
        return self._engine.domains

    @property
    def network(self) -> Literal["libfabric", "verbs", "group"] | None:
        """What carries rows between the domains, if there are several.

        With "group", calls block the host, and neither graph capture nor `regroup` works.
        """
        return self._engine.network

    def dispatch(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor | None = None
    ) -> tuple[Tensor, Plan]:
        """Sends each token to its experts. Differentiable in `x`.

        Args:
            x: `[tokens, hidden]`.
            topk_idx: Integer `[tokens, topk]`, with -1 for no expert.
            topk_weights: Floating-point `[tokens, topk]`. `combine` applies the values that they
                have now, in float32.

        Returns:
            A row for each slot that names a local expert, ordered by expert, source rank, token
            and slot; and the plan. Compact rows are ordered by source rank and token.
            There are `max_rows` rows. Without that setting the call waits for the exact count, or
            takes the worst case if it is being traced or captured. Rows that did not arrive are
            uninitialised, and so are their gradients.
        """
        weights = topk_weights
        if not (
            is_plain_eager() and type(x) is type(topk_idx) is Tensor and type(weights) in _PLAIN
        ):
            x, topk_idx, weights, needs_operator = unwrap(x, topk_idx, weights)
            if needs_operator:
                rows = self._rows if is_traced(x) else self._row_count()
                out, memory = _operators.dispatch(
                    x, topk_idx, detached(weights), self._key, rows, self._plan_words
                )
                return out, self._plan_of(out, _operators.keep(memory), x, weights)
        rows = self._row_count() if self._waits else self._rows
        if x.requires_grad and is_grad_enabled():
            if in_func_transform():
                refuse_transforms()
            out, routed = _autograd.dispatch(x, (self._layout, self._key, topk_idx, weights, rows))
            if rows == EXACT:
                out = _without_spare_storage(out)
        elif rows == EXACT:
            out, _, routed = _native.dispatch_exact(self._layout, x, topk_idx, weights)
        else:
            out, _, routed, _ = _native.dispatch(self._layout, x, topk_idx, weights, rows)
        plan = Plan(self, routed.memory, routed.tokens, weights)
        plan._routed = routed
        if rows == EXACT:
            plan._rows = out.shape[0]
        return out, plan

    def dispatch_fp8(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        scale_format: ScaleFormat = "float32",
        scales: Tensor | None = None,
        exact: bool = False,
        global_scale: Tensor | None = None,
        tiled: bool = False,
    ) -> tuple[Tensor, Tensor, Plan]:
        """`dispatch` of rows with scales. For the gradient of `x`, see `Plan.placeholder`.

        Args:
            scale_format: How `x` is quantized on the way. The first three give e4m3 with a scale
                for each 128 channels, and "ue8m0" packs four of those to an int32. "mxfp8" gives
                e4m3 with an e8m0 scale for each 32. "nvfp4" gives two e2m1 values to a uint8, with
                an e4m3 scale for each 16.
            scales: `[tokens, any]`, if `x` is quantized already, to MXFP8 for example. Both then
                arrive bit for bit, and `scale_format` has no effect.
            exact: Without `max_rows`, waits for the row count as `dispatch` does. By default the
                output then has room for the worst case.
            global_scale: One float by which "nvfp4" multiplies `x` first. By default 1.
            tiled: Returns one-byte scales in the tiles of 128 rows and 4 columns that cuBLAS and
                CUTLASS take. Their rows are rounded up to whole tiles.

        Returns:
            The rows, their scales, and the plan.
        """
        weights, needs_operator = topk_weights, False
        if not (
            is_plain_eager() and type(x) is type(topk_idx) is Tensor and type(weights) in _PLAIN
        ):
            x, topk_idx, weights, needs_operator = unwrap(x, topk_idx, weights)
        if x.requires_grad and is_grad_enabled():
            raise InvalidArgumentError(_NO_GRADIENT)
        if needs_operator or exact or scales is not None or global_scale is not None or tiled:
            scaling = as_scaling(scale_format, scales, global_scale, tiled)
            return self._dispatch_scaled(x, topk_idx, weights, scaling, exact)
        # The extension takes None for no quantizing. As a string it is refused instead.
        out, scales, routed, _ = _native.dispatch(
            self._layout, x, topk_idx, weights, self._rows, None, str(scale_format)
        )
        plan = Plan(self, routed.memory, routed.tokens, weights)
        plan._routed = routed
        assert scales is not None
        return out, scales, plan

    def combine(
        self,
        rows: Tensor,
        plan: Plan,
        *,
        weighted: bool = True,
        as_fp8: bool = False,
        when_produced: Produced | None = None,
    ) -> Tensor:
        """Sums each token's rows to `[tokens, hidden]`.

        Differentiable in `rows` and in the weights. Only the weights' gradient needs `rows` to be
        kept, so all ranks must agree on whether the weights require one.

        Args:
            rows: bfloat16, float16 or float32, in the order of dispatch's output. Padding is never
                read.
            weighted: Whether to apply the weights, if dispatch had any. Turn it off if the experts
                have applied `plan.row_weights()`.
            as_fp8: Halves the bytes that travel, and moves each rank's share of a sum by up to
                1/16 of itself. For inference.
            when_produced: `(counters, block_rows, threshold)` lets another stream still write the
                rows. Each block of rows is read once its element of the int32 `[1, blocks]`
                counters has reached the threshold. For inference.
        """
        if as_fp8 or when_produced is not None:
            return self._combine_for_inference(rows, plan, weighted, as_fp8, when_produced)[0]
        if not isinstance(plan, Plan) or plan._buffer is not self:
            raise InvalidArgumentError(_FOREIGN_PLAN)
        weights = plan._weights if weighted else None
        topk = self._topk if plan._is_weighted and weighted else None
        is_plain = is_plain_eager()
        if (weights is not None or plan._tables_version is not None) and (
            is_plain or not is_compiling()
        ):
            plan._check_unchanged(weighted)
        needs_operator = traced = False
        if not (is_plain and type(rows) is Tensor):
            rows = local("rows", rows)
            matrix_shape("rows", rows)
            needs_operator, traced = must_be_operator(rows), is_traced(rows)
        needs_gradient = (weights is not None or rows.requires_grad) and is_grad_enabled()
        if needs_gradient and not traced and _torch_compat.has_saved_tensor_hooks():
            # A recomputation ends once the last tensor is saved, so saving first spares the call.
            return self._start_combine(_pending.in_order, rows, plan, weighted).finish()
        if needs_operator:
            return _operators.keep(
                _operators.combine(rows, plan._memory, weights, self._key, plan._tokens, topk)
            )
        routed = plan._routed or _native.Plan(self._layout, plan._memory, plan._tokens)
        if needs_gradient:
            if in_func_transform():
                refuse_transforms()
            out: Tensor = _autograd.combine(rows, weights, (routed, self._key, topk))
            return out
        return _native.combine(routed, rows, "plain" if topk is None else "weighted")[0]

    def start_dispatch(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor | None = None
    ) -> Pending[tuple[Tensor, Plan]]:
        """Starts `dispatch`, which then overlaps the current stream's work until it is finished.

        The backward pass overlaps the gradients of that work likewise. On the CPU, under
        `torch.compile` and under a dispatch mode, the whole call is made at once.

        In latency mode with gradients disabled, a call that does not wait for its row count is
        split, and holds no SM in between. At most two split calls may be in flight: finish call n
        before you start call n + 2, and finish all before a call of the throughput protocol.
        """
        x, topk_idx, weights, needs_operator = unwrap(x, topk_idx, topk_weights)
        if needs_operator:
            return Pending(self.dispatch(x, topk_idx, weights))
        if self._splits() and self._row_count() != EXACT:
            out, _, routed, receive = _native.dispatch(
                self._layout, x, topk_idx, weights, self._rows, split=True
            )
            return _pending.split((out, self._plan_of(out, routed.memory, x, weights)), receive)
        start, needs_gradient = _pending.on_side_stream, x.requires_grad and is_grad_enabled()
        with torch.no_grad():
            pending = start(self._device, lambda: self.dispatch(x, topk_idx, weights))
        if not needs_gradient:
            return pending
        plan = pending._result[1]
        attach = _autograd.start_dispatch(x, self._layout, self._key, plan._memory, start)
        return pending._then(lambda sent: (attach(sent[0]), plan))

    def start_dispatch_fp8(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        scale_format: ScaleFormat = "float32",
        scales: Tensor | None = None,
        exact: bool = False,
        global_scale: Tensor | None = None,
        tiled: bool = False,
    ) -> Pending[tuple[Tensor, Tensor, Plan]]:
        """Starts `dispatch_fp8`: see `start_dispatch`."""
        x, topk_idx, weights, needs_operator = unwrap(x, topk_idx, topk_weights)
        scaling = as_scaling(scale_format, scales, global_scale, tiled)
        if x.requires_grad and is_grad_enabled():
            raise InvalidArgumentError(_NO_GRADIENT)
        if needs_operator or exact or not self._splits():
            start = _pending.in_order if needs_operator else _pending.on_side_stream
            return start(
                self._device, lambda: self._dispatch_scaled(x, topk_idx, weights, scaling, exact)
            )
        name, scales, global_scale, tiled = scaling
        out, out_scales, routed, receive = _native.dispatch(
            self._layout,
            x,
            topk_idx,
            weights,
            self._rows,
            scales,
            quantize=name if scales is None else None,
            split=True,
            global_scale=global_scale,
            tiled=tiled,
        )
        assert out_scales is not None
        plan = self._plan_of(out, routed.memory, x, weights)
        return _pending.split((out, out_scales, plan), receive)

    def start_combine(
        self,
        rows: Tensor,
        plan: Plan,
        *,
        weighted: bool = True,
        as_fp8: bool = False,
        when_produced: Produced | None = None,
    ) -> Pending[Tensor]:
        """Starts `combine`: see `start_dispatch`."""
        if as_fp8 or when_produced is not None:
            call = functools.partial(
                self._combine_for_inference, rows, plan, weighted, as_fp8, when_produced
            )
            if self._splits():
                return _pending.split(*call(split=True))
            return _pending.on_side_stream(self._device, lambda: call()[0])
        rows = local("rows", rows)
        matrix_shape("rows", rows)
        if must_be_operator(rows):
            return Pending(self.combine(rows, plan, weighted=weighted))
        if not isinstance(plan, Plan) or plan._buffer is not self:
            raise InvalidArgumentError(_FOREIGN_PLAN)
        plan._check_unchanged(weighted)
        if not self._splits():
            return self._start_combine(_pending.on_side_stream, rows, plan, weighted)
        return _pending.split(*self._combine_for_inference(rows, plan, weighted, split=True))

    def drop_overflow(self, topk_idx: Tensor) -> Tensor:
        """Returns int64 ids with -1 in each slot whose row would lie past its rank's `max_rows`.

        A dispatch of those ids cannot overflow. A rank keeps its first rows, so the result is the
        same in every run. Collective, and never waits. It costs about as much as two routings.
        """
        topk_idx = local("topk_idx", topk_idx)
        matrix_shape("topk_idx", topk_idx)
        if not self._can_overflow:
            raise InvalidArgumentError("no row can overflow without max_rows; give the buffer one")
        if must_be_operator(topk_idx):
            return _operators.keep(_operators.drop_overflow(topk_idx, self._key))
        return _overflow.drop_overflow(topk_idx, self._key)

    def limited(self, max_tokens: int) -> "Buffer":
        """The same buffer for calls in which no rank has more than `max_tokens`. Local.

        Without a `mode`, the limit chooses their protocol, so a buffer for prefill also decodes
        fast. All ranks must make such a call with the same limit. Dispatch never waits, and its
        output has room for the worst case of that limit.
        """
        max_tokens = as_size("max_tokens", max_tokens)
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        view._shape, view._max_tokens = self._shape._replace(common_tokens=max_tokens), max_tokens
        view._plan_for(None)
        view._waits = False
        return view

    def shared_memory(self) -> AbstractContextManager[None]:
        """Puts the CUDA tensors that this thread allocates inside it in the shared heap.

        Around an expert's last GEMM, it lets `combine` read the rows in place. Results never
        depend on it. Tensors are ordinary if the heap is full or they are of 1 MiB or less, while
        another thread is inside, and on the CPU, in a capture and under `torch.compile`.
        """
        return contextlib.nullcontext() if is_compiling() else AllocatingInHeap(self._engine)

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether a tensor lies in this buffer's shared heap."""
        return tensor.device == self._device and self._engine.is_shared(tensor.data_ptr())

    def poll(self) -> None:
        """Raises the first error that this rank's kernels have found so far. It does not wait."""
        self._engine.poll()

    def synchronize(self) -> None:
        """Waits for this rank's calls, and raises the first error that their kernels found."""
        self._engine.synchronize()

    def counters(self) -> Counters:
        """Waits for this rank's calls, and reads its counters. It works after a timeout too."""
        rows, waited, remote, network = self._engine.counters()
        rows = rows[: len(self._local_experts)]
        return Counters(
            rows if self._trials is None else self._trials.without(rows), waited, remote, network
        )

    def _dispatch_scaled(
        self,
        x: Tensor,
        topk_idx: Tensor,
        weights: Tensor | None,
        scaling: Scaling,
        exact: bool,
    ) -> tuple[Tensor, Tensor, Plan]:
        rows = self._row_count() if exact and not is_traced(x) else self._rows
        _, scales, global_scale, _ = scaling
        needs_operator = must_be_operator(x, topk_idx, weights, scales, global_scale)
        out, out_scales, memory = (_operators if needs_operator else _calls).dispatch_fp8(
            x, topk_idx, detached(weights), self._key, rows, self._plan_words, *scaling
        )
        return out, out_scales, self._plan_of(out, _operators.keep(memory), x, weights)

    def _combine_for_inference(
        self,
        rows: Tensor,
        plan: Plan,
        weighted: bool,
        as_fp8: bool = False,
        when_produced: Produced | None = None,
        split: bool = False,
    ) -> tuple[Tensor, _native.Pending | None]:
        if not isinstance(plan, Plan) or plan._buffer is not self:
            raise InvalidArgumentError(_FOREIGN_PLAN)
        rows = local("rows", rows)
        matrix_shape("rows", rows)
        has_gradient = rows.requires_grad or (weighted and plan._weights is not None)
        if must_be_operator(rows) or (has_gradient and is_grad_enabled()):
            raise InvalidArgumentError(_ONLY_FOR_INFERENCE)
        plan._check_unchanged(weighted)
        routed = plan._routed or _native.Plan(self._layout, plan._memory, plan._tokens)
        rule: _native._Rule = "weighted" if plan._is_weighted and weighted else "plain"
        return _native.combine(
            routed, rows, rule, split=split, as_fp8=bool(as_fp8), when_produced=when_produced
        )

    def _start_combine(
        self, start: _pending.Start, rows: Tensor, plan: Plan, weighted: bool
    ) -> Pending[Tensor]:
        """Saves for the backward pass, and only then starts the call."""
        weights, attach = plan._weights if weighted else None, None
        if (weights is not None or rows.requires_grad) and is_grad_enabled():
            refuse_transforms()
            topk = self._topk if plan._is_weighted and weighted else None
            attach = _autograd.start_combine(
                rows, weights, topk, self._layout, self._key, plan._memory, start
            )
        with torch.no_grad():
            pending = start(self._device, lambda: self.combine(rows, plan, weighted=weighted))
        return pending if attach is None else pending._then(attach)

    def _plan_of(self, out: Tensor, memory: Tensor, x: Tensor, weights: Tensor | None) -> Plan:
        plan = Plan(self, memory, x.shape[0], weights)
        plan._rows = out.shape[0]
        return plan

    def _splits(self) -> bool:
        """A recomputation can stop between the phases, so only inference splits its calls."""
        return self._is_latency and not is_grad_enabled()

    def _row_count(self) -> int:
        """The rows of an eager dispatch's output."""
        if not self._waits or (self._device.type == "cuda" and _torch_compat.is_capturing()):
            return self._rows
        return EXACT


def _without_spare_storage(rows: Tensor) -> Tensor:
    """An exact dispatch allocates by a guess, which one heavy layer raises for all the others."""
    spare = rows.untyped_storage().nbytes() - rows.nbytes
    return rows.clone() if spare > max(_MOST_SPARE_BYTES, rows.nbytes // 2) else rows

"""Replicas of hot experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ferro_ep import _native, _replica_operators
from ferro_ep._buffer import Buffer
from ferro_ep._engine import OnePerRank, as_size
from ferro_ep._operators import keep
from ferro_ep._tensors import FLOATS, check_tensor, local, refuse_transforms, required
from ferro_ep.errors import InvalidArgumentError


class Balancer(OnePerRank):
    """Levels the ranks' loads with replicas of experts.

    The router names *logical* experts, and the buffer knows only *physical* ones. Each rank's
    physical experts are its own share of the logical ones, and then its *spares*, each of which
    has room for one replica. So the buffer needs `experts + ranks * spares` experts.

    Creating a balancer is local, and cannot be captured. Its methods are collective like the
    buffer's. They follow the current stream, never wait for the GPU, and can be captured and
    compiled. All layers can share one balancer.

    Args:
        buffer: The buffer that carries the calls.
        experts: The number of logical experts.
        exact: Makes `plan` give no rank more rows than the mean of its NVLink domain, rounded up.
            Each rank then needs as many spares as it has experts.
        min_rows: Otherwise `plan` makes no replica that takes fewer rows than this off a rank's
            surplus. By default it is 1/64 of the mean.
    """

    def __init__(
        self, buffer: Buffer, *, experts: int, exact: bool = False, min_rows: int | None = None
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise InvalidArgumentError(f"the buffer is a {type(buffer).__name__}; pass a Buffer")
        if exact and min_rows is not None:
            raise InvalidArgumentError("an exact plan makes replicas of any size; omit min_rows")
        self._buffer, self._key, self._device = buffer, buffer._key, buffer.device
        self._experts, self._exact = as_size("experts", experts), bool(exact)
        self._min_rows = None if min_rows is None else as_size("min_rows", min_rows)

        domains = buffer.domains
        self._ranks, self._physical = len(domains), buffer._layout.experts
        if self._physical < self._experts or self._physical % self._ranks:
            raise InvalidArgumentError(
                f"the buffer has {self._physical} experts; give it the {experts} logical ones and "
                f"all spares, which together must be a multiple of the {self._ranks} ranks"
            )
        self._spares = (self._physical - self._experts) // self._ranks
        own = self._experts // self._ranks
        if exact and self._spares < own:
            raise InvalidArgumentError(
                f"an exact plan may need {own} spares a rank, not {self._spares}; give the buffer "
                f"{2 * self._experts} experts"
            )
        rank = buffer.local_experts.start // len(buffer.local_experts)
        self._members = domains.count(domains[rank])
        _native.open_balancer(buffer._layout, self._experts)

    @property
    def spares(self) -> int:
        """How many spares each rank has."""
        return self._spares

    def plan(self, topk_idx: Tensor) -> tuple[Tensor, Tensor]:
        """Chooses replicas for this batch, within each NVLink domain.

        Returns:
            The physical ids for `Buffer.dispatch`, int32 `[tokens, topk]`; and the mapping, int32
            `[ranks of this domain, spares]`. It has each spare's expert, counted from 0 within the
            domain, or -1.
        """
        shape = [self._members, self._spares]
        physical_idx, mapping = _replica_operators.plan_replicas(
            self._ids(topk_idx), self._key, self._experts, shape, self._exact, self._min_rows
        )
        return keep(physical_idx), mapping

    def place(self, topk_idx: Tensor, placement: Tensor) -> Tensor:
        """Returns the physical ids under the caller's placement, such as EPLB's.

        `placement` is int32 `[physical experts]`, with the logical expert of each, or -1. It must
        name every expert, and be equal on all ranks. An expert's slots are split evenly among its
        copies. A graph follows changes that are made to it in place.
        """
        check_tensor("the placement", placement, self._device, (self._physical,), (torch.int32,))
        by_rank = placement.reshape(self._ranks, -1)
        return keep(
            _replica_operators.place(self._ids(topk_idx), self._key, self._experts, by_rank)
        )

    def replicate(self, weights: Tensor, mapping: Tensor) -> Tensor:
        """Returns this rank's `weights`, `[own experts, ...]`, followed by those of its spares.

        Differentiable: the backward pass is `sum_gradients`. Empty spares are uninitialised.
        """
        weights = self._by_expert("the weights", weights)
        return keep(_replica_operators.replicate(weights, self._mapping(mapping), self._key))

    def copy_weights(
        self, weights: Tensor | Sequence[Tensor], spares: Tensor | Sequence[Tensor], mapping: Tensor
    ) -> None:
        """Fills `spares`, `[spares, ...]`, from the owners' `weights`, `[own experts, ...]`.

        It takes one tensor of each or several, of any type, and has no gradient. `spares` must be
        contiguous. Empty spares are left alone.
        """
        for own, spare in self._pairs("the weights", weights, spares, mapping, writes_spares=True):
            _replica_operators.copy_weights(own, spare, mapping, self._key)
            keep(spare)

    def sum_gradients(
        self,
        gradients: Tensor | Sequence[Tensor],
        spares: Tensor | Sequence[Tensor],
        mapping: Tensor,
    ) -> None:
        """Adds the gradients in all ranks' `spares` to their owners' contiguous `gradients`.

        The tensors are bfloat16, float16 or float32. A sum is taken in float32, in the order of
        the mapping, and rounded once. `spares` are not changed.
        """
        name = "the gradients"
        for own, spare in self._pairs(name, gradients, spares, mapping, writes_spares=False):
            _replica_operators.sum_gradients(own, spare, mapping, self._key)
            keep(own)

    def _ids(self, topk_idx: Tensor) -> Tensor:
        return check_tensor("topk_idx", local("topk_idx", topk_idx), self._device, (None, None))

    def _mapping(self, mapping: Tensor, spares: int | None = None) -> Tensor:
        shape = (self._members, spares)
        return check_tensor("the mapping", mapping, self._device, shape, (torch.int32,))

    def _by_expert(self, name: str, tensor: Tensor) -> Tensor:
        tensor = required(name, local(name, tensor))
        is_eager = not torch.compiler.is_compiling()
        if is_eager:
            refuse_transforms(tensor)
        shape = (None,) * max(tensor.dim(), 1)
        return check_tensor(name, tensor, self._device, shape, readable=is_eager)

    def _pairs(
        self,
        name: str,
        owned: Tensor | Sequence[Tensor],
        spares: Tensor | Sequence[Tensor],
        mapping: Tensor,
        *,
        writes_spares: bool,
    ) -> list[tuple[Tensor, Tensor]]:
        """Checks all tensors, so that a refusal comes before any of them is sent."""
        owned = owned if isinstance(owned, Sequence) else [owned]
        spares = spares if isinstance(spares, Sequence) else [spares]
        if len(owned) != len(spares):
            raise InvalidArgumentError(
                f"{name} are {len(owned)} tensors but the spares {len(spares)}; pass as many"
            )
        pairs = []
        for own, spare in zip(owned, spares, strict=True):
            own, spare = self._by_expert(name, own), self._by_expert("the spares", spare)
            check_tensor("the spares", spare, None, (None, *own.shape[1:]), (own.dtype,))
            self._mapping(mapping, spare.shape[0])
            if not writes_spares:
                check_tensor(name, own, None, tuple(own.shape), FLOATS)
            if not (spare if writes_spares else own).is_contiguous():
                written = "the spares" if writes_spares else name
                raise InvalidArgumentError(f"{written} are written in place; make them contiguous")
            pairs.append((own.detach(), spare.detach()))
        return pairs

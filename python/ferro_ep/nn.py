"""A ready-made expert-parallel layer: dispatch, the experts and combine, with a level load."""

import functools
from collections.abc import Callable
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)

from ferro_ep import _mlp, _torch_compat
from ferro_ep._balancer import Balancer
from ferro_ep._buffer import Buffer
from ferro_ep._engine import OnePerRank, as_size, refusing_together, resolve_device
from ferro_ep._group import DEFAULT_TIMEOUT, Group
from ferro_ep._layer_weights import Replicated, scale_gradient
from ferro_ep._swiglu import swiglu
from ferro_ep._tensors import check_tensor, local, required
from ferro_ep.errors import InvalidArgumentError

__all__ = ["ExpertParallel"]


class ExpertParallel(OnePerRank, torch.nn.Module):
    """Runs experts that are spread over the ranks.

    It has no parameters, so one instance serves all layers with the same experts and top-k.
    Creating, calling and closing it are collective.

    Args:
        mesh: The experts are split along its last dimension, and repeated along any others. By
            default it is all ranks of torch's default group.
        max_tokens, hidden, topk, experts: As for `Buffer`. The ranks own equally many experts.
        replicas: How many replicas of other ranks' experts a rank may hold, to level each batch's
            load. With "exact", every rank gets the mean number of rows.
        average: Divides the weights' gradients by the size of the mesh, as DDP and FSDP2 do with
            the other parameters'. Turn it off if your trainer scales them itself.
        settings: The other arguments of `Buffer`.

    Attributes:
        buffer: Its `Buffer`, for `poll` and `counters`. The spares count as experts there.
    """

    def __init__(
        self,
        mesh: DeviceMesh | None = None,
        *,
        max_tokens: int,
        hidden: int,
        topk: int,
        experts: int,
        replicas: int | Literal["exact"] = 0,
        average: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__()
        # A model is often built on the meta device, where no buffer can be.
        with torch.device("cpu"):
            self.mesh = mesh = _checked_mesh(mesh, settings.get("device"))
            group, ranks = mesh.get_group(mesh.ndim - 1), mesh.size(-1)
            with refusing_together(Group(group), settings.get("timeout", DEFAULT_TIMEOUT)):
                self._own, spares = _own_and_spares(as_size("experts", experts), ranks, replicas)
            self.buffer = Buffer(
                group,
                max_tokens=max_tokens,
                hidden=hidden,
                topk=topk,
                experts=ranks * (self._own + spares),
                **{"device": mesh.device_type, **settings},
            )
            is_exact = replicas == "exact"
            if is_exact and settings.get("max_rows") is None and self.buffer.network is None:
                padding = (self._own + spares) * (settings.get("expert_alignment", 1) - 1)
                self.buffer._plan_for(int(max_tokens * topk + padding))
            self._balancer = (
                Balancer(self.buffer, experts=experts, exact=is_exact) if spares else None
            )
        self._factor = 1 / mesh.size() if average else 1.0

    def shard(self, whole: Tensor) -> torch.nn.Parameter:
        """Makes a parameter of this rank's share of `whole`, which is `[experts, ...]`.

        It is a DTensor, so a distributed checkpoint of it loads at any number of ranks. Nothing is
        sent: `whole` must be equal on all ranks, or on the meta device.
        """
        self._check_count("the tensor", required("the tensor", whole), self.mesh.size(-1))
        placements = _placements(self.mesh, Replicate())
        share = distribute_tensor(whole.detach(), self.mesh, placements, src_data_rank=None)
        return torch.nn.Parameter(share, share.is_floating_point())

    def expert_parameters(self, model: torch.nn.Module) -> list[torch.nn.Parameter]:
        """The parameters of `model` that `shard` has made, for `fully_shard` to ignore."""
        placements = _placements(self.mesh, Replicate())
        return [
            parameter
            for parameter in model.parameters()
            if isinstance(parameter, DTensor)
            and (parameter.device_mesh, parameter.placements) == (self.mesh, placements)
        ]

    def exclude_from_ddp(self, model: torch.nn.Module) -> torch.nn.Module:
        """Makes `DistributedDataParallel` ignore the experts' parameters. Returns `model`."""
        _torch_compat.exclude_from_ddp(model, self.expert_parameters(model))
        return model

    def forward(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        *weights: Tensor,
        activation: Callable[[Tensor], Tensor] = swiglu,
        function: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """Returns each token's weighted sum of its experts' results: `[tokens, hidden]`.

        Args:
            x, topk_idx, topk_weights: As for `Buffer.dispatch`.
            weights: Each is from `shard`, or a plain tensor of this rank's experts. Without a
                `function` there are two, of which each expert is `[out, in]` as in a linear layer.
                They are cast to the type of `x`, and both to that of an active autocast.
            activation: What lies between those two layers. By default SwiGLU, with the gate first.
            function: Replaces all three, as `function(rows, row_weights, plan, *weights)`.
                It returns each row's result times its weight. With replicas, the weights have the
                spares' too, and are valid only during the call and its backward pass.
        """
        buffer, x = self.buffer, local("x", x)
        # Dispatch checks these too, but only after the planner's call.
        check_tensor("x", x, buffer.device, (None, None))
        for name, routed in (("topk_idx", topk_idx), ("topk_weights", topk_weights)):
            check_tensor(name, local(name, routed), buffer.device, (x.shape[0], buffer._topk))
        own = [self._local(f"weight {index}", weight) for index, weight in enumerate(weights)]
        is_mlp = function is None
        if function is None:
            self._check_mlp(x, own, activation)
            if torch.is_autocast_enabled(x.device.type):
                x = x.to(torch.get_autocast_dtype(x.device.type))
            own = [weight.to(x.dtype) for weight in own]
            function = functools.partial(_mlp.mlp, buffer, activation)
        if self._balancer is None:
            replicated, own = None, [scale_gradient(weight, self._factor) for weight in own]
        else:
            topk_idx, mapping = self._balancer.plan(topk_idx)
            replicated = Replicated(self._balancer, mapping, own, self._factor, in_place=is_mlp)
        rows, plan = buffer.dispatch(x, topk_idx, topk_weights)
        if replicated is None:
            rows = function(rows, plan.row_weights(), plan, *own)
        else:
            rows = function(rows, plan.row_weights(), plan, *replicated.weights)
            rows = replicated.release_until_backward(rows)
        return buffer.combine(rows, plan, weighted=False)

    def close(self) -> None:
        """Closes the buffer. Leaving a `with` block without an exception does so too."""
        self.buffer.close()

    def __enter__(self) -> "ExpertParallel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.buffer.__exit__(*exception)

    def _local(self, name: str, weight: Tensor) -> Tensor:
        """This rank's experts. Their gradient is summed over the ranks that repeat them."""
        mesh = self.mesh
        if isinstance(weight, DTensor):
            if (weight.device_mesh, weight.placements) != (mesh, _placements(mesh, Replicate())):
                raise InvalidArgumentError(
                    f"{name} has placements {weight.placements} on {weight.device_mesh}; make it "
                    "with shard(), and do not let fully_shard gather it from other expert ranks"
                )
        else:
            self._check_count(name, required(name, weight), 1)
            if mesh.ndim == 1:
                return weight
            weight = DTensor.from_local(weight, mesh, _placements(mesh, Replicate()))
        if mesh.ndim > 1:
            # This moves nothing, but its backward pass sums the partial gradients.
            weight = weight.redistribute(placements=weight.placements)
        return weight.to_local(grad_placements=_placements(mesh, Partial()))

    def _check_count(self, name: str, weight: Tensor, ranks: int) -> None:
        if weight.dim() == 0 or weight.shape[0] != ranks * self._own:
            raise InvalidArgumentError(
                f"{name} has shape {list(weight.shape)}; use [{ranks * self._own}, ...], with an "
                f"entry for each expert{' of this rank' if ranks == 1 else ''}"
            )

    def _check_mlp(self, x: Tensor, weights: list[Tensor], activation: object) -> None:
        if self.buffer._is_compact:
            raise InvalidArgumentError("compact rows are not grouped by expert; pass a function")
        if not (
            [weight.dim() for weight in weights] == [3, 3]
            and weights[0].shape[2] == x.shape[1]
            and weights[0].device == weights[1].device == self.buffer.device
        ):
            found = [f"{list(weight.shape)} on {weight.device}" for weight in weights]
            raise InvalidArgumentError(
                f"the weights are {found}; pass a function, or two tensors on {x.device}: "
                f"[experts, any, {x.shape[1]}] and [experts, hidden, width]"
            )
        if activation is swiglu and weights[0].shape[1] != 2 * weights[1].shape[2]:
            raise InvalidArgumentError(
                f"the first weight has {weights[0].shape[1]} outputs, and SwiGLU needs twice the "
                f"second's {weights[1].shape[2]} inputs; change them, or pass an activation"
            )


def _checked_mesh(mesh: DeviceMesh | None, device: Any) -> DeviceMesh:
    if mesh is None and dist.is_initialized():
        world = cast(dist.ProcessGroup, dist.group.WORLD)
        return DeviceMesh.from_group(world, resolve_device(device).type, mesh_dim_names=("ep",))
    if not isinstance(mesh, DeviceMesh):
        raise InvalidArgumentError(
            f"the mesh is {mesh!r}; call torch.distributed.init_process_group, or pass a "
            "DeviceMesh, which DeviceMesh.from_group makes of a process group"
        )
    return mesh


def _own_and_spares(experts: int, ranks: int, replicas: int | str) -> tuple[int, int]:
    if experts % ranks:
        raise InvalidArgumentError(
            f"{ranks} ranks cannot share {experts} experts evenly; use a mesh that divides them"
        )
    if isinstance(replicas, str | bool) and replicas != "exact":
        raise InvalidArgumentError(f"replicas is {replicas!r}; use a number or 'exact'")
    own = experts // ranks
    return own, own if replicas == "exact" else as_size("replicas", replicas)


def _placements(mesh: DeviceMesh, repeated: Placement) -> tuple[Placement, ...]:
    return *[repeated] * (mesh.ndim - 1), Shard(0)

"""Expert parallelism for Hugging Face transformers 5.27 or later.

Importing this module registers it, for `DistributedConfig(ep_implementation="ferro_ep")`.
"""

from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.functional import pad

from ferro_ep._plan import Plan
from ferro_ep._tensors import FLOATS
from ferro_ep._torch_compat import without_dispatch_modes
from ferro_ep.errors import InvalidArgumentError, UnsupportedError
from ferro_ep.nn import ExpertParallel

try:
    from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface
except ImportError as error:
    raise ImportError(
        "ferro_ep.transformers needs transformers 5.27 or later; run pip install -U transformers"
    ) from error

__all__ = ["close", "register"]

# Layers of equal shapes and settings share one. Only `close` removes any, so all ranks agree on
# when a new one is made, which they would not if that were left to the garbage collector.
_layers: dict[tuple[object, ...], ExpertParallel] = {}


def register(
    name: str = "ferro_ep",
    *,
    max_tokens: int = 8192,
    replicas: int | Literal["exact"] = 0,
    **settings: Any,
) -> None:
    """Registers an `ep_implementation` with these settings, for the models that are loaded later.

    Args:
        max_tokens: The most tokens of a rank's batch, over the size of its tensor-parallel group.
        replicas, settings: As for `ferro_ep.nn.ExpertParallel`.
    """
    if settings.get("layout", "expert_major") != "expert_major":
        raise InvalidArgumentError("the experts take their rows in groups; omit the layout")
    settings = {"max_tokens": max_tokens, "replicas": replicas, **settings}
    EPImplementationInterface.register(name, type(name, (_FerroEP,), {"settings": settings}))


def close() -> None:
    """Frees the buffers of all models. Collective. A model that is called again makes new ones."""
    while _layers:
        _layers.popitem()[1].close()


class _FerroEP(EPImplementation):  # type: ignore[misc]
    """Serves one module of experts. transformers shards its weights, and scales their gradients."""

    settings: dict[str, Any]

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._experts, self._group = experts, ep_mesh.get_group()
        self._key = (id(self._group), self.num_local_experts, type(self))

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs, mesh = (hidden_states, top_k_index, top_k_weights), self.tp_mesh
        if hidden_states.shape[0] > (limit := self.settings["max_tokens"] * mesh.size()):
            raise InvalidArgumentError(
                f"the batch has {hidden_states.shape[0]} tokens, and the limit is {limit}; call "
                "ferro_ep.transformers.register(max_tokens=...) before from_pretrained"
            )
        if mesh.size() == 1:
            return self._run(*inputs)
        # The ranks of a tensor-parallel group hold the same batch, so each sends a part of it.
        wholes = (DTensor.from_local(tensor, mesh, [Replicate()]) for tensor in inputs)
        out = self._run(*(whole.redistribute(mesh, [Shard(0)]).to_local() for whole in wholes))
        shape, strides = torch.Size((hidden_states.shape[0], out.shape[1])), (out.shape[1], 1)
        parts = DTensor.from_local(out, mesh, [Shard(0)], shape=shape, stride=strides)
        return parts.full_tensor()

    def _run(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        experts, weights = self._experts, self._plain_weights()
        if weights is None and self.settings["replicas"]:
            raise UnsupportedError(
                f"{type(experts).__name__} runs its own forward pass, which cannot take replicas, "
                "since it is quantized, has a bias or a norm, or has an experts_implementation "
                "other than grouped_mm; register with replicas=0"
            )
        key = (*self._key, x.shape[1], topk_idx.shape[1])
        layer = _layers[key] if key in _layers else self._new_layer(key, x, topk_idx)
        if weights is None:
            return layer.forward(x, topk_idx, topk_weights, function=self._own_forward)
        activation = experts._apply_gate if experts.has_gate else experts.act_fn
        x = x.to(weights[0].dtype)
        return layer.forward(x, topk_idx, topk_weights, *weights, activation=activation)

    def _plain_weights(self) -> list[Tensor] | None:
        """The two `[experts, out, in]` weights, if the experts are those and an activation."""
        experts = self._experts
        # Only the classes that `use_experts_implementation` describes have this attribute.
        if getattr(experts, "has_post_expert_norm", True):
            return None
        names = ["gate_up_proj" if experts.has_gate else "up_proj", "down_proj"]
        found = dict(experts.named_parameters())
        if (
            experts.config._experts_implementation not in ("auto", "grouped_mm")
            or set(found) != set(names)
            or any(weight.dtype not in FLOATS for weight in found.values())
        ):
            return None
        return [found[name].mT if experts.is_transposed else found[name] for name in names]

    def _own_forward(self, rows: Tensor, row_weights: Tensor, plan: Plan) -> Tensor:
        """Gives each row to the module's forward pass as a token with one expert."""
        ids, count, dtype = plan.row_experts().long(), rows.shape[0], rows.dtype
        # Rows that did not arrive are uninitialised, and so are their gradients. transformers skips
        # the id after its last expert, but only some of its kernels keep such values out of sums.
        absent = ids < 0
        inputs = (
            rows.masked_fill(absent, 0),
            ids.masked_fill(absent, self.num_local_experts),
            row_weights.masked_fill(absent, 0).to(dtype),
        )
        # Not all of them take an empty batch, after which the backward pass must still be made.
        padded = (pad(tensor, (0, 0, 0, 1)) if count == 0 else tensor for tensor in inputs)
        out: Tensor = self.experts_forward(*padded)
        return out[:count].masked_fill(absent, 0).to(dtype)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _new_layer(self, key: tuple[object, ...], x: Tensor, topk_idx: Tensor) -> ExpertParallel:
        # Loading can leave the ranks further apart than set-up waits. The group waits longer.
        with without_dispatch_modes():
            arrived = torch.zeros(1, device=x.device)
            dist.all_reduce(arrived, group=self._group)
            arrived.cpu()
        _layers[key] = ExpertParallel(
            self.ep_mesh,
            hidden=x.shape[1],
            topk=topk_idx.shape[1],
            experts=self.num_local_experts * self.ep_mesh.size(),
            average=False,
            **self.settings,
        )
        return _layers[key]


register()

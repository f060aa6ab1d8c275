"""What the tests of the servers share: an import of single modules, and experts to compare with."""

import importlib.machinery
import importlib.util
import sys
import types
from pathlib import Path
from unittest import mock

import torch

from ferro_ep.deep_ep._alias import activate
from ranks import RANKS

EXPERTS, TOPK, HIDDEN, LIMIT = 12, 3, 2048, 32
LOCAL = EXPERTS // RANKS
# Each rank's tokens. Servers have idle ranks.
TOKENS = (7, 0, 16)
BLOCK = 128


class MockModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, mock.MagicMock(name=f"{self.__name__}.{name}"))
        return getattr(self, name)


class PartialImport:
    """Imports the `real` modules of a server from its release, unchanged, and mocks all others.

    `mocked` gives members of those others a behaviour, by module.
    """

    def __init__(self, package, real, mocked):
        found = importlib.util.find_spec(package)
        assert found, f"{package} is not on the path; run make test-frameworks"
        self._root = Path(found.submodule_search_locations[0]).parent
        self._package, self._real, self._mocked = package, real, mocked
        activate()
        sys.meta_path.insert(0, self)

    def find_spec(self, name, path, target=None):
        if name in self._real:
            file = self._root / f"{name.replace('.', '/')}.py"
            return importlib.util.spec_from_file_location(name, file)
        if name.partition(".")[0] == self._package:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MockModule(spec.name)

    def exec_module(self, module):
        vars(module).update(self._mocked.get(module.__name__, {}))


def batch(rank, seed=0, tokens=TOKENS):
    """This rank's tokens, ids and weights."""
    generator = torch.Generator().manual_seed(seed * RANKS + rank.index)
    x = torch.randn(tokens[rank.index], HIDDEN, generator=generator).bfloat16()
    weights, ids = torch.rand(len(x), EXPERTS, generator=generator).topk(TOPK)
    return rank.take(x, ids, weights)


def gains(experts):
    """An expert multiplies each channel by a gain of its own."""
    channels = torch.arange(HIDDEN, device=experts.device)
    return 1 + (experts[..., None] * 5 + channels) % 13 / 4


def quantize(x, *_, **__):
    """Stands in for a server's GPU kernel: FP8 with a float32 scale for each block."""
    blocks = x.float().unflatten(1, (-1, BLOCK))
    scales = blocks.abs().amax(2).clamp(min=1e-4) / 448
    return (blocks / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def restored(rows, scales):
    return rows.float() if scales is None else rows.float() * scales.repeat_interleave(BLOCK, -1)


def on_compact_rows(rank, rows, local_ids, weights):
    """The weighted sum over a row's local experts. Other ids, and rows without any, add nothing."""
    is_local = (local_ids >= 0) & (local_ids < LOCAL)
    terms = rows[:, None] * gains(local_ids + rank.index * LOCAL) * weights[..., None]
    return terms.where(is_local[..., None], 0).sum(1).bfloat16()


def on_rows_by_expert(rank, rows, counts):
    """For `[local experts, capacity, hidden]`. Rows past the counts become NaN."""
    experts = torch.arange(LOCAL, device=rows.device) + rank.index * LOCAL
    is_used = torch.arange(rows.shape[1], device=rows.device) < counts[:, None]
    return (rows * gains(experts)[:, None]).where(is_used[..., None], torch.nan).bfloat16()


def assert_dense(found, x, ids, weights, fp8=False):
    """Compares with all experts on this rank, so closely that one lost slot shows."""
    x = restored(*quantize(x)) if fp8 else x.float()
    wanted = (x[:, None] * gains(ids) * weights[..., None]).sum(1)
    assert found.shape == wanted.shape
    assert ((found - wanted).norm(dim=1) <= 0.01 * wanted.norm(dim=1)).all()


def check_layer(rank, layer, fp8, captures):
    """Runs `layer(x, ids, weights)` on new batches. On a GPU it may first capture it, unwarmed."""
    if captures and rank.device.type == "cuda":
        inputs, graph = batch(rank), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = layer(*inputs)
        for seed in (1, 2):
            for held, new in zip(inputs, batch(rank, seed), strict=True):
                held.copy_(new)
            graph.replay()
            assert_dense(out, *inputs, fp8)
    for seed in (3, 4):
        inputs = batch(rank, seed)
        assert_dense(layer(*inputs), *inputs, fp8)

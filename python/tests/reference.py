"""What the calls must produce, by plain loops on the CPU. Any rank can rebuild every batch."""

import dataclasses

import torch

from ranks import RANKS

EXPERTS, TOPK, HIDDEN = 12, 5, 256
LOCAL = EXPERTS // RANKS
MAX_TOKENS = 40


@dataclasses.dataclass
class Job:
    """Uneven batches with some slots switched off. By default the middle rank has no token."""

    tokens: tuple = (37, 0, 22)
    seed: int = 0
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self):
        self.generator = torch.Generator().manual_seed(self.seed)
        self.x = [self.noise(count, HIDDEN) for count in self.tokens]
        self.weights = [torch.rand(count, TOPK, generator=self.generator) for count in self.tokens]
        self.ids = []
        for count in self.tokens:
            ids = torch.rand(count, EXPERTS, generator=self.generator).topk(TOPK).indices
            ids[torch.rand(count, TOPK, generator=self.generator) < 0.15] = -1
            ids[1:2] = -1
            self.ids.append(ids)

    def noise(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def inputs(self, rank):
        own = (self.x[rank.index], self.ids[rank.index], self.weights[rank.index])
        return [tensor.to(rank.device, copy=True) for tensor in own]

    def slots(self):
        for source, ids in enumerate(self.ids):
            for token, experts in enumerate(ids.tolist()):
                yield from ((e, source, token, slot) for slot, e in enumerate(experts) if e >= 0)

    def compact(self, rank):
        """(source, token) of each row."""
        return sorted({(source, t) for e, source, t, _ in self.slots() if e // LOCAL == rank})

    def by_expert(self, rank):
        """For each local expert, (source, token, slot) of each row."""
        slots = list(self.slots())
        experts = range(rank * LOCAL, (rank + 1) * LOCAL)
        return [[slot[1:] for slot in slots if slot[0] == expert] for expert in experts]

    def expanded(self, rank, alignment=1):
        """(source, token, slot) of each row, or None for padding."""
        rows = []
        for arrivals in self.by_expert(rank):
            rows += arrivals + [None] * (-len(arrivals) % alignment)
        return rows

    def local_ids(self, rank):
        ids = gather(self.ids, self.compact(rank))
        return torch.where(ids // LOCAL == rank, ids % LOCAL, -1)


def gather(tensors, places):
    """Each place's row of its source's tensor, and zeros for padding."""
    zeros = tensors[0].new_zeros(tensors[0].shape[1:])
    return torch.stack([zeros if at is None else tensors[at[0]][at[1]] for at in places])


def ordered_sum(terms, like):
    """Adds in float32 from left to right, and rounds once."""
    total = torch.zeros(like.shape[1:])
    for term in terms:
        total += term.float()
    return total.to(like.dtype)


def rows_like(like, rows):
    return torch.stack(rows) if rows else torch.empty_like(like)


def quantized(x, power_of_two):
    blocks = x.float().unflatten(1, (-1, 128))
    largest = blocks.abs().amax(2).clamp(min=1e-4)
    scales, factors = largest * (1 / 448), torch.full_like(largest, 448) / largest
    if power_of_two:
        scales = scales.log2().ceil().exp2()
        factors = 1 / scales
    return (blocks * factors[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def packed_exponents(scales):
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    return torch.nn.functional.pad(exponents, (0, -scales.shape[1] % 4)).view(torch.int32)


def assert_same(found, wanted):
    """Bit for bit, but for the sign of zero."""
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if found.element_size() == 1:
        found, wanted = found.view(torch.uint8), wanted.view(torch.uint8)
    torch.testing.assert_close(found.cpu(), wanted.cpu(), rtol=0, atol=0)

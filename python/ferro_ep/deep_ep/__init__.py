"""DeepEP's interface over FerroEP's engine, for CUDA and CPU tensors.

`python -m ferro_ep.deep_ep install` makes `import deep_ep` resolve to this package.
"""

import torch

from ferro_ep.deep_ep.buffers.allocator import (
    BufferAllocator,
    get_num_allocation_alignment,
    get_num_tma_alignment,
)
from ferro_ep.deep_ep.buffers.elastic import ElasticBuffer, EPHandle
from ferro_ep.deep_ep.buffers.ep import EPBuffer
from ferro_ep.deep_ep.buffers.legacy import Buffer, Config
from ferro_ep.deep_ep.hybrid_ep_buffer import HybridEPBuffer
from ferro_ep.deep_ep.utils.event import EventHandle, EventOverlap

__all__ = [
    "Buffer",
    "BufferAllocator",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "get_num_allocation_alignment",
    "get_num_tma_alignment",
    "topk_idx_t",
]

# The release of DeepEP whose interface this follows.
__version__ = "2.1.0"

topk_idx_t = torch.int64

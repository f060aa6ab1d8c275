"""Fast, deterministic dispatch and combine for Mixture-of-Experts layers.

`Buffer` is the native interface. `ferro_ep.deep_ep` offers DeepEP's over the same engine, and
`ferro_ep.nn` a whole layer.
"""

from ferro_ep._balancer import Balancer
from ferro_ep._buffer import Buffer, Counters
from ferro_ep._engine import release_dropped
from ferro_ep._pending import Pending
from ferro_ep._plan import Plan
from ferro_ep.errors import (
    Error,
    ExpertIdError,
    GroupError,
    InvalidArgumentError,
    MaskedError,
    MismatchError,
    RankTimeoutError,
    ResourceError,
    RowBudgetError,
    UnsupportedError,
)

__all__ = [
    "Balancer",
    "Buffer",
    "Counters",
    "Error",
    "ExpertIdError",
    "GroupError",
    "InvalidArgumentError",
    "MaskedError",
    "MismatchError",
    "Pending",
    "Plan",
    "RankTimeoutError",
    "ResourceError",
    "RowBudgetError",
    "UnsupportedError",
    "release_dropped",
]

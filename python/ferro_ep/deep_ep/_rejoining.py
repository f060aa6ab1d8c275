"""Brings the engines of a drop-in buffer together again, with new processes or new memory."""

import dataclasses
from typing import Any, NamedTuple

from ferro_ep._engine import Settings, resolve_device
from ferro_ep._group import Group
from ferro_ep.deep_ep._endpoint import Endpoint
from ferro_ep.errors import InvalidArgumentError, MismatchError

# The value says whether an engine serves the calls for decoding, or the others.
Endpoints = dict[Endpoint, bool]


class _Blueprint(NamedTuple):
    """What a newcomer needs in order to make an engine. It travels as JSON."""

    settings: dict[str, Any]
    device_type: str
    decodes: bool
    lender: int | None


def rejoin(group: Group, endpoints: Endpoints, state: Any, is_newcomer: bool) -> Any:
    """Collective. Fills a newcomer's `endpoints`, and returns the `state` of the other ranks."""
    own = None if is_newcomer else [group.rank, _blueprints(endpoints), state]
    found = group.all_gather_json(own, "regroup, resume or join")
    if not (existing := [it for it in found if it is not None]):
        raise InvalidArgumentError("no rank of the group has a buffer to join; construct one")
    _, blueprints, state = existing[0]
    if odd := [rank for rank, theirs, _ in existing if len(theirs) != len(blueprints)]:
        raise MismatchError(
            f"rank {odd[0]} has missed a call that set up an engine; let a new buffer join for it"
        )
    if is_newcomer:
        for it in map(_Blueprint._make, blueprints):
            lender = None if it.lender is None else list(endpoints)[it.lender]
            device, settings = resolve_device(it.device_type), Settings(**it.settings)
            endpoints[Endpoint(group, device, settings, lender, joins=True)] = it.decodes
    else:
        for endpoint in endpoints:
            endpoint.rejoin(group, has_newcomers=None in found)
    return state


def _blueprints(endpoints: Endpoints) -> list[_Blueprint]:
    order = list(endpoints)
    return [
        _Blueprint(
            dataclasses.asdict(it.settings),
            it.device.type,
            decodes,
            lender=None if it.lender is None else order.index(it.lender),
        )
        for it, decodes in endpoints.items()
    ]

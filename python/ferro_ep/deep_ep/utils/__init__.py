"""The events, at the path from which Megatron imports them."""

from ferro_ep.deep_ep.utils.event import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]

"""Calls that cost more through Python than they do themselves. `intrinsics.pyx` is the twin."""

from threading import get_ident
from time import monotonic

__all__ = ["get_ident", "monotonic"]

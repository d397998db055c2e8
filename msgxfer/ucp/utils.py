"""ucx-py's `ucp.utils`."""

import asyncio
import contextlib
import hashlib
import logging
import os
import warnings

import numpy as np
from numpy.typing import ArrayLike

from msgxfer.ucp._context import logger
from msgxfer.ucp._interfaces import get_address
from msgxfer.ucp.exceptions import UCXConfigError

__all__ = ["get_address", "get_event_loop", "get_ucxpy_logger", "hash64bits", "hmean"]


def get_event_loop() -> asyncio.AbstractEventLoop:
    """Return the running loop, or else this thread's, which is made if it has no open one."""
    if (running := asyncio._get_running_loop()) is not None:
        return running
    # Not a new one each time, as in ucx-py: listeners and endpoints belong to their loop.
    with contextlib.suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (loop := asyncio.get_event_loop()).is_closed():
            return loop
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def get_ucxpy_logger() -> logging.Logger:
    """Return this layer's logger, at `UCXPY_LOG_LEVEL`. Unless logging is set up, it prints."""
    if given := os.environ.get("UCXPY_LOG_LEVEL", "").strip():
        levels = logging.getLevelNamesMapping()
        if given.upper() not in levels:
            raise UCXConfigError(
                f"UCXPY_LOG_LEVEL must be one of {', '.join(levels)}, not {given!r}"
            )
        logger.setLevel(given.upper())
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    return logger


def hash64bits(*args: object) -> int:
    """Return the unsigned 64-bit number that ucx-py makes of the arguments' `repr`."""
    digest = hashlib.sha1(repr(args).encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest[:8], "big")


def hmean(a: ArrayLike) -> float:
    """Return the harmonic mean, or 0 if there are no values or one is 0."""
    values = np.asarray(a, float)
    return float(values.size / np.reciprocal(values).sum()) if values.size and values.all() else 0.0

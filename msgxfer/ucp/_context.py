"""What ucx-py keeps for the whole process, between `init` and `reset`."""

import asyncio
import gc
import logging
import math
import os
import sys
import weakref
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Protocol, TypeAlias

from msgxfer.options import allows_anyone_by_environment
from msgxfer.ucp.exceptions import UCXConfigError, UCXError

logger = logging.getLogger("msgxfer.ucp")

Allocator: TypeAlias = Callable[[int], Any]

_SCHEMES = {"auto": "", "tcp": "tcp://", "shm": "shm://", "ucx": "ucx://"}


class Closable(Protocol):
    def closed(self) -> bool: ...


class Context:
    def __init__(self, connect_timeout: float | None = None) -> None:
        transport = os.environ.get("MSGXFER_TRANSPORT") or "auto"
        if transport not in _SCHEMES:
            raise UCXConfigError(
                f"MSGXFER_TRANSPORT must be one of {', '.join(_SCHEMES)}, not {transport!r}"
            )
        self.transport = transport
        self.options: dict[str, Any] = {
            "token": os.environ.get("MSGXFER_TOKEN") or None,
            "max_message_size": sys.maxsize,
            "connect_timeout": _seconds(connect_timeout),
        }
        try:
            self.allow_anyone = allows_anyone_by_environment()
        except ValueError as error:
            raise UCXConfigError(str(error)) from None
        self.allocators: dict[str, Allocator] = {"host": bytearray}
        self.users: weakref.WeakSet[Closable] = weakref.WeakSet()

    def address(self, host: str, port: int) -> str:
        if ":" in host and not host.startswith("["):
            host = f"[{host}]"
        return f"{_SCHEMES[self.transport]}{host}:{port}"

    def open_users(self) -> list[str]:
        return [repr(user) for user in self.users if not user.closed()]


_context: Context | None = None
# Event loops hold their tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


def current() -> Context:
    global _context
    if _context is None:
        _context = Context()
    return _context


def current_or_next() -> Context:
    """For a look at the settings that leaves `init` possible."""
    return _context or Context()


def init(
    options: Mapping[str, str] | None = None,
    env_takes_precedence: bool = False,
    blocking_progress_mode: bool | None = None,
    connect_timeout: float | None = None,
) -> None:
    """Set up now, rather than at the first call. Only `connect_timeout` has an effect."""
    global _context
    if _context is not None:
        raise RuntimeError("ucp is already initiated: call reset() before init()")
    _context = Context(connect_timeout)
    if options:
        logger.warning(
            "init ignores UCX's options (%s): to use UCX, set MSGXFER_TRANSPORT=ucx and "
            "give them as UCX_* environment variables",
            ", ".join(map(str, options)),
        )


def reset() -> None:
    """Forget `init` and the allocators. Raises UCXError if an endpoint or listener is open."""
    global _context
    context, _context = _context, None
    if context is not None:
        gc.collect()  # What has been dropped is as good as closed.
        if still_open := context.open_users():
            raise UCXError(
                "Trying to reset UCX but not all Endpoints and/or Listeners are closed(): "
                + ", ".join(still_open)
            )


def register_am_allocator(allocator: Allocator, allocator_type: str) -> None:
    """Have `am_recv` call `allocator(nbytes)` for what was sent from "host" or "cuda" memory."""
    if allocator_type not in ("host", "cuda"):
        raise ValueError(f'allocator_type must be "host" or "cuda", not {allocator_type!r}')
    if not callable(allocator):
        raise TypeError(f"allocator must be a function of a size in bytes, not {allocator!r}")
    current().allocators[allocator_type] = allocator


def spawn(
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, None], name: str
) -> asyncio.Task[None]:
    task = loop.create_task(coroutine, name=name)
    # ucx-py's programs may exit with endpoints open and their loop merely stopped.
    task._log_destroy_pending = False  # type: ignore[attr-defined]
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def _seconds(timeout: float | None) -> float:
    given = os.environ.get("UCXPY_CONNECT_TIMEOUT", 5) if timeout is None else timeout
    try:
        seconds = float(given)
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds > 0:
        name = "UCXPY_CONNECT_TIMEOUT" if timeout is None else "connect_timeout"
        raise UCXConfigError(f"{name} must be more than 0 seconds, not {given!r}")
    return seconds

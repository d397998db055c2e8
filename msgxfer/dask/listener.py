"""Dask's `Listener`."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias

from distributed import Worker
from distributed.comm.addressing import get_address_host, parse_host_port, unparse_host_port
from distributed.comm.core import BaseListener, Comm, CommClosedError
from distributed.comm.utils import ensure_concrete_host
from distributed.utils import ensure_ip

import msgxfer
from msgxfer.dask.comm import MsgxferComm, logger
from msgxfer.dask.settings import Scheme, Settings, host_facing

CommHandler: TypeAlias = Callable[[Comm], object]

# Event loops hold their tasks only weakly, and a handler may outlive its listener.
_tasks: set[asyncio.Task[None]] = set()


class MsgxferListener(BaseListener):
    def __init__(
        self,
        scheme: Scheme,
        loc: str,
        handler: CommHandler,
        deserialize: bool = True,
        *,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **arguments: Any,
    ) -> None:
        super().__init__()
        self.prefix = scheme.prefix
        self.deserialize = deserialize
        self.allow_offload = allow_offload
        self._scheme = scheme
        self._settings = Settings(scheme, loc, arguments)
        self._host, self._port = parse_host_port(loc, default_port)
        self._default_host = default_host
        self._handler = handler
        self._listeners: list[msgxfer.Listener] = []
        self._bound: tuple[str, int] | None = None

    async def start(self) -> None:
        host = ensure_ip(self._host) if self._host else "0.0.0.0"
        port = self._listen(host, self._port)
        self._bound = host, port
        if not self._host:
            with contextlib.suppress(msgxfer.ListenError):  # The machine may have no IPv6.
                self._listen("::", port)

    def stop(self) -> None:
        while self._listeners:
            self._listeners.pop().stop()

    def get_host_port(self) -> tuple[str, int]:
        if self._bound is None:
            raise ValueError("this listener has no address until it has been started")
        return self._bound

    @property
    def listen_address(self) -> str:
        return self.prefix + unparse_host_port(*self.get_host_port())

    @property
    def contact_address(self) -> str:
        host, port = self.get_host_port()
        if host in ("0.0.0.0", "::"):
            default = self._default_host or self._host_facing_scheduler()
            host = ensure_concrete_host(host, default)  # type: ignore[no-untyped-call]
        return self.prefix + unparse_host_port(host, port)

    def _host_facing_scheduler(self) -> str | None:
        """The `default_host` that a worker passes only to tcp:// and tls://."""
        server = getattr(self._handler, "__self__", None)
        if not isinstance(server, Worker):
            return None
        return host_facing(get_address_host(server.scheduler.address))

    def _listen(self, host: str, port: int) -> int:
        settings = self._settings
        address = settings.address(host, port)
        listener = msgxfer.listen(address, allow_anyone=settings.allow_anyone, **settings.options)
        self._listeners.append(listener)
        _spawn(self._accept(listener), f"accepting on {listener.address}").add_done_callback(
            lambda _: listener.stop()
        )
        assert listener.port is not None
        return listener.port

    async def _accept(self, listener: msgxfer.Listener) -> None:
        async for endpoint in listener:
            _spawn(self._serve(self._wrap(endpoint)), f"serving {endpoint.peer_address}")
            del endpoint  # Or its unread messages would stay until the next connection.

    def _wrap(self, endpoint: msgxfer.Endpoint) -> MsgxferComm:
        comm = MsgxferComm(
            self._scheme, endpoint.local_address, endpoint.peer_address, self.deserialize
        )
        comm.attach(endpoint)
        comm.allow_offload = self.allow_offload
        return comm

    async def _serve(self, comm: MsgxferComm) -> None:
        if not self._listeners:
            # It missed `abort_handshaking_comms`, and its client would wait for ever.
            comm.abort()
            return
        try:
            await self.on_connection(comm)
        except Exception as error:
            comm.abort()
            if isinstance(error, CommClosedError):
                logger.info("%s closed before the handshake completed", comm.peer_address)
            else:
                logger.exception("the handshake with %s failed", comm.peer_address)
            return
        try:
            if inspect.isawaitable(result := self._handler(comm)):
                await result
        except Exception:
            logger.exception("the handler for %s failed", comm.peer_address)


def _spawn(coroutine: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
    task = asyncio.create_task(coroutine, name=name)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task

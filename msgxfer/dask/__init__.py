"""Dask's `msgxfer://` and `msgxfer-ucx://` schemes. Dask finds them by their entry points."""

from typing import Any

from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.registry import Backend
from distributed.utils import ensure_ip

from msgxfer.dask.connector import MsgxferConnector
from msgxfer.dask.listener import CommHandler, MsgxferListener
from msgxfer.dask.settings import Scheme, host_facing


class MsgxferBackend(Backend):
    """Shared memory between processes on one host, and TCP between hosts."""

    scheme = Scheme("msgxfer://", None)

    def get_connector(self) -> MsgxferConnector:
        return MsgxferConnector(self.scheme)

    def get_listener(
        self, loc: str, handle_comm: CommHandler, deserialize: bool, **arguments: Any
    ) -> MsgxferListener:
        return MsgxferListener(self.scheme, loc, handle_comm, deserialize, **arguments)

    def get_address_host(self, loc: str) -> str:
        return parse_host_port(loc, 0)[0]

    def get_address_host_port(self, loc: str) -> tuple[str, int]:
        return parse_host_port(loc)

    def resolve_address(self, loc: str) -> str:
        host, port = parse_host_port(loc)
        return unparse_host_port(ensure_ip(host), port)

    def get_local_address_for(self, loc: str) -> str:
        return unparse_host_port(host_facing(self.get_address_host(loc)))


class MsgxferUcxBackend(MsgxferBackend):
    """Large frames go through UCX."""

    scheme = Scheme("msgxfer-ucx://", "ucx")

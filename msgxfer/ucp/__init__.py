"""ucx-py's API over msgxfer: replace `import ucp` with `from msgxfer import ucp`."""

from msgxfer.ucp import exceptions
from msgxfer.ucp._context import init, register_am_allocator, reset
from msgxfer.ucp._endpoint import Endpoint, create_endpoint, fence, flush
from msgxfer.ucp._interfaces import get_address
from msgxfer.ucp._listener import Listener, create_listener
from msgxfer.ucp._ucx_only import (
    continuous_ucx_progress,
    create_endpoint_from_worker_address,
    get_active_transports,
    get_config,
    get_ucp_context_info,
    get_ucp_worker,
    get_ucp_worker_info,
    get_ucx_address_from_buffer,
    get_ucx_version,
    get_worker_address,
    progress,
    recv,
)

__all__ = [
    "Endpoint",
    "Listener",
    "continuous_ucx_progress",
    "create_endpoint",
    "create_endpoint_from_worker_address",
    "create_listener",
    "exceptions",
    "fence",
    "flush",
    "get_active_transports",
    "get_address",
    "get_config",
    "get_ucp_context_info",
    "get_ucp_worker",
    "get_ucp_worker_info",
    "get_ucx_address_from_buffer",
    "get_ucx_version",
    "get_worker_address",
    "init",
    "progress",
    "recv",
    "register_am_allocator",
    "reset",
]

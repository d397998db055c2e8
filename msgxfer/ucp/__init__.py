"""ucx-py's API over msgxfer: replace `import ucp` with `from msgxfer import ucp`."""

from msgxfer import __version__ as __version__
from msgxfer.ucp import _descriptions, exceptions, utils
from msgxfer.ucp._context import init, register_am_allocator, reset
from msgxfer.ucp._descriptions import (
    get_active_transports,
    get_config,
    get_ucp_context_info,
    get_ucp_worker_info,
    get_ucx_version,
)
from msgxfer.ucp._endpoint import Endpoint, create_endpoint, fence, flush
from msgxfer.ucp._interfaces import get_address
from msgxfer.ucp._listener import Listener, create_listener
from msgxfer.ucp._ucx_only import (
    continuous_ucx_progress,
    create_endpoint_from_worker_address,
    get_ucp_worker,
    get_ucx_address_from_buffer,
    get_worker_address,
    progress,
    recv,
)
from msgxfer.ucp.utils import get_ucxpy_logger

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
    "get_ucxpy_logger",
    "get_worker_address",
    "init",
    "progress",
    "recv",
    "register_am_allocator",
    "reset",
    "utils",
]


def __getattr__(name: str) -> str:
    if name == "__ucx_version__":  # Not at import, since it may load UCX.
        return _descriptions.dotted_ucx_version()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

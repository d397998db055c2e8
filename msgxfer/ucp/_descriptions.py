"""The calls that describe UCX in ucx-py. Here they describe what msgxfer uses."""

import errno
import importlib
import os

import msgxfer
from msgxfer.gpu import driver
from msgxfer.ucp._context import current_or_next
from msgxfer.ucp._interfaces import INTERFACE_VARIABLE
from msgxfer.ucp.exceptions import UCXError

_NO_UCX = (0, 0, 0)


def get_active_transports() -> set[str]:
    """Return those of "shm", "tcp" and "ucx" that may carry messages."""
    transport = current_or_next().transport
    if transport == "auto":
        return {"tcp"} if _obstacle_to("shm") else {"shm", "tcp"}
    if obstacle := _obstacle_to(transport):
        raise UCXError(f"MSGXFER_TRANSPORT={transport} can't be used: {obstacle}")
    # Small messages go by the socket.
    return {"ucx", "tcp"} if transport == "ucx" else {transport}


def get_config() -> dict[str, str]:
    """Return the settings in force. `TLS` and `NET_DEVICES` are UCX's only where it is used."""
    context, transports = current_or_next(), get_active_transports()
    if "ucx" in transports:
        lanes, devices = os.environ.get("UCX_TLS"), os.environ.get("UCX_NET_DEVICES")
    else:
        lanes, devices = ",".join(sorted(transports)), os.environ.get(INTERFACE_VARIABLE)
    return {
        "TLS": lanes or "all",
        "NET_DEVICES": devices or "all",
        "MSGXFER_TRANSPORT": context.transport,
        "UCXPY_CONNECT_TIMEOUT": f"{context.options['connect_timeout']:g}",
    }


def get_ucx_version() -> tuple[int, int, int]:
    """Return the version of the UCX that `MSGXFER_TRANSPORT=ucx` uses, and otherwise zeros."""
    if "ucx" not in get_active_transports():
        return _NO_UCX
    # msgxfer has loaded it by now, in the way that spares the signals and the environment.
    major, minor, release = importlib.import_module("ucxx").get_ucx_version()
    return major, minor, release


def dotted_ucx_version() -> str:
    return ".".join(map(str, get_ucx_version()))


def get_ucp_context_info() -> str:
    """Describe the library and its settings, for people to read."""
    ucx = "without UCX" if get_ucx_version() == _NO_UCX else f"with UCX {dotted_ucx_version()}"
    settings = [f"{name}={value}" for name, value in get_config().items()]
    return "\n  ".join([f"msgxfer {msgxfer.__version__}, {ucx}", *settings])


def get_ucp_worker_info() -> str:
    """Describe the open listeners and endpoints, for people to read."""
    users = sorted(current_or_next().open_users())
    head = f"msgxfer in process {os.getpid()}, open listeners and endpoints: {len(users)}"
    return "\n  ".join([head, *users])


def describe_endpoint(endpoint: msgxfer.Endpoint, is_closed: bool) -> str:
    stats = endpoint.stats
    lines = [
        f"msgxfer endpoint {endpoint.local_address} to {endpoint.peer_address}",
        f"transport: {endpoint.transport}",
        f"state: {'closed' if is_closed else 'open'}",
        f"messages sent: {stats.messages_sent} ({stats.bytes_sent} bytes)",
        f"messages received: {stats.messages_received} ({stats.bytes_received} bytes)",
    ]
    return "\n  ".join(lines)


def has_gpu() -> bool:
    try:
        return driver.started().count > 0
    except RuntimeError:
        return False


def _obstacle_to(transport: str) -> str | None:
    """`listen` refuses a transport that this process lacks. This one accepts nobody."""
    try:
        msgxfer.listen(f"{transport}://127.0.0.1:0").stop()
    except msgxfer.ListenError as error:
        if error.errno == errno.EPROTONOSUPPORT:
            return str(error)
    return None

"""The calls that make sense only on UCX itself. Each says what to use instead."""

from collections.abc import Callable
from typing import NoReturn

from msgxfer.ucp.exceptions import UCXError

_BY_HOST_AND_PORT = "connect with create_listener and create_endpoint"
_LOOP = "remove the call, since the event loop makes all progress"
RAW_HANDLE = "use ucxx if you need UCX's own objects"


class TiedToUcx(UCXError, NotImplementedError):
    def __init__(self, name: str, alternative: str) -> None:
        super().__init__(name, alternative)

    def __str__(self) -> str:
        return "{} is tied to UCX itself, so msgxfer.ucp lacks it: {}".format(*self.args)


def tied_to_ucx(name: str, alternative: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise TiedToUcx(name, alternative)

    refuse.__name__ = refuse.__qualname__ = name
    refuse.__doc__ = f"Raises UCXError: {alternative}."
    return refuse


continuous_ucx_progress = tied_to_ucx("continuous_ucx_progress", _LOOP)
create_endpoint_from_worker_address = tied_to_ucx(
    "create_endpoint_from_worker_address", _BY_HOST_AND_PORT
)
get_ucp_worker = tied_to_ucx("get_ucp_worker", RAW_HANDLE)
get_ucx_address_from_buffer = tied_to_ucx("get_ucx_address_from_buffer", _BY_HOST_AND_PORT)
get_worker_address = tied_to_ucx("get_worker_address", _BY_HOST_AND_PORT)
progress = tied_to_ucx("progress", _LOOP)
recv = tied_to_ucx("recv without an endpoint", "call recv on the endpoint of each peer")

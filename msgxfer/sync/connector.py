"""Connecting to a listener, from blocking code."""

from functools import partial
from typing import Unpack

from msgxfer.connection.address import AddressLike
from msgxfer.connection.background import Background, check_has_real_threads
from msgxfer.connection.connector import dial, parse_arguments
from msgxfer.errors import ConnectError, describe_os_error
from msgxfer.options import ConnectArguments
from msgxfer.sync.calls import deadline_of
from msgxfer.sync.endpoint import Endpoint
from msgxfer.sync.waiting import wait_elsewhere


def connect(
    address: AddressLike, *, timeout: float | None = None, **options: Unpack[ConnectArguments]
) -> Endpoint:
    """Connect to a listener of either kind, and return an endpoint that works with `with`.

    Leaving the block normally closes the endpoint, and leaving it by an exception aborts it.
    """
    check_has_real_threads()
    deadline = deadline_of(timeout)
    parsed, settings = parse_arguments(address, options)
    try:
        dialling = Background("msgxfer connect", partial(dial, parsed, settings, Endpoint))
    except OSError as error:
        shortage = ConnectError(f"can't connect to {parsed}: {describe_os_error(error)}")
        shortage.errno = error.errno
        raise shortage from error
    task = dialling.task
    try:
        wait_elsewhere(dialling.done.wait, deadline)
        dialling.finish()
    except BaseException:
        dialling.finish()
        if not task.cancelled() and task.exception() is None:
            task.result().abort()
        raise
    if task.cancelled():
        raise TimeoutError(f"connecting to {parsed} timed out after {timeout} s")
    return task.result()._hand_to_program()

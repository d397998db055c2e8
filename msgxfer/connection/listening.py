"""What both kinds of listener do: bind with care, and tell of a handler that fails."""

import errno
import logging

from msgxfer.connection.address import AddressLike, parse_address
from msgxfer.connection.binding import Binding, listen_error
from msgxfer.connection.establish import transports_for
from msgxfer.errors import ConnectError, ConnectionLost
from msgxfer.options import ListenArguments, Options, parse_options
from msgxfer.runtime.face import Face
from msgxfer.system import forks

logger = logging.getLogger("msgxfer")


class Bound:
    """A listener's address."""

    def __init__(self, address: AddressLike, options: ListenArguments) -> None:
        parsed = parse_address(address)
        self._options = parse_options(options, is_listener=True)
        try:
            transports_for(parsed, self._options)
        except ConnectError as error:
            raise listen_error(parsed, error.errno, str(error)) from None
        binding = Binding(parsed)
        try:
            _check_exposure(binding, self._options)
        except BaseException:
            binding.close()
            raise
        self._binding = binding
        logger.debug("listening on %s", binding.address)
        self._is_inherited = False
        forks.in_child(self, Bound._disown)

    @property
    def address(self) -> str:
        """What `connect` takes: the address as it was given, with the real port."""
        return str(self._binding.address)

    @property
    def port(self) -> int | None:
        """None for a Unix socket."""
        address = self._binding.address
        return None if address.is_path else address.port

    def _check_process(self) -> None:
        if self._is_inherited:
            raise RuntimeError("this listener belongs to the parent process: listen after a fork")

    def _disown(self) -> None:
        self._is_inherited = True


def log_failure(endpoint: Face, error: BaseException) -> None:
    while isinstance(error, ExceptionGroup) and error.split(ConnectionLost)[1] is None:
        error = error.exceptions[0]
    # A peer that dies is no fault of the handler's, so its traceback would be noise.
    is_peer_gone = isinstance(error, ConnectionLost) and endpoint.closed
    logger.error(
        "the handler for %s failed: %s",
        endpoint.peer_address,
        str(error) or type(error).__name__,
        exc_info=None if is_peer_gone else error,
    )


def _check_exposure(binding: Binding, options: Options) -> None:
    if binding.is_loopback() or options.authenticates or not options.allow_pickle:
        return
    if options.ssl is None:
        cause = "allow_pickle on a network would let strangers run code: set token= or ssl="
        raise listen_error(binding.address, errno.EACCES, cause)
    if options.allow_anyone:
        logger.warning(
            "%s has allow_pickle, so anyone who can reach it can run code: "
            "require client certificates, or set token=",
            binding.address,
        )

"""Warning, once, that an install without the compiled core has cost a connection its speed."""

import itertools
import logging

from msgxfer.connection.address import Address
from msgxfer.options import Options, Peer
from msgxfer.transports import tcp
from msgxfer.transports.shm import stream as shm

logger = logging.getLogger("msgxfer")

# The peer often runs from the same install. This tells it apart from one that asked for TCP.
_FEATURE = "shm-wanted"

_occasions = itertools.count()


def features(address: Address, options: Options) -> list[str]:
    return [_FEATURE] if _would_offer_shm(address, options) else []


def warn_if_it_costs(local: Address, remote: Address, options: Options, peer: Peer) -> None:
    is_peer_willing = "shm" in peer.transports or _FEATURE in peer.features
    if not (is_peer_willing and _would_offer_shm(local, options)):
        return
    is_one_host = local.host == remote.host or tcp.is_loopback(remote.host)
    if is_one_host and next(_occasions) == 0:
        logger.warning(
            "the connection to %s uses TCP, which is several times slower than shared memory on "
            "one host: %s. `msgxfer info` says how, and tcp:// chooses TCP without this warning",
            remote,
            shm.UNAVAILABLE,
        )


def _would_offer_shm(address: Address, options: Options) -> bool:
    return shm.LACKS_ONLY_CORE and not address.scheme and options.ssl is None

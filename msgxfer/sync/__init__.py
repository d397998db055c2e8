"""msgxfer for code that has no event loop. docs/api.md describes it."""

from msgxfer.sync.connector import connect
from msgxfer.sync.endpoint import Endpoint
from msgxfer.sync.listener import Listener, listen
from msgxfer.sync.pipe import Pipe
from msgxfer.sync.waiting import wait

__all__ = ["Endpoint", "Listener", "Pipe", "connect", "listen", "wait"]

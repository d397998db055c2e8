"""msgxfer for code that has no event loop. docs/api.md describes it."""

from msgxfer.queues.pipe import Pipe, PipeEnd
from msgxfer.sync.connector import connect
from msgxfer.sync.endpoint import Endpoint
from msgxfer.sync.items import AnswerStream
from msgxfer.sync.listener import Listener, listen
from msgxfer.sync.publishing import Publisher, Subscriber
from msgxfer.sync.waiting import wait

__all__ = [
    "AnswerStream",
    "Endpoint",
    "Listener",
    "Pipe",
    "PipeEnd",
    "Publisher",
    "Subscriber",
    "connect",
    "listen",
    "wait",
]

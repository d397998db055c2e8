"""The calls that a small message makes, for an event loop's endpoint. They are its compiled half.

Each does at once what it can, and otherwise returns the rest for the endpoint to await.
"""

from collections.abc import Awaitable
from typing import Any

from msgxfer.protocol.call_tags import request_tag
from msgxfer.protocol.operation import NEVER
from msgxfer.runtime.asyncio_receiving import Receiving, new_receiving
from msgxfer.runtime.driver import Driver
from msgxfer.runtime.receiver import Receiver
from msgxfer.runtime.requester import Requester, target_for
from msgxfer.runtime.sender import Sender
from msgxfer.sink import Target
from msgxfer.tags import encode_tag

ANY_TAG = object()


class Calls:
    def __init__(
        self,
        driver: Driver,
        sender: Sender,
        receiver: Receiver,
        requester: Requester,
        allow_pickle: bool,
    ) -> None:
        self._driver = driver
        self._sender = sender
        self._receiver = receiver
        self._requester = requester
        self._allow_pickle = allow_pickle

    def send(self, obj: object, tag: object, may_move: bool) -> Awaitable[None] | None:
        key = encode_tag(tag)
        return self._sender.start(self._sender.encode(obj, may_move), key, may_move, NEVER)

    def receive(self, tag: object, target: Target) -> Any:
        """The message, or else a `Receiving`, to be awaited at once and given to `received`."""
        key = None if tag is ANY_TAG else encode_tag(tag)
        delivery = self._receiver.take_now(key, target, NEVER)
        if delivery is None:
            return new_receiving(self._receiver, self._receiver.new_receive(key, target, NEVER))
        return delivery.build(self._allow_pickle, key is None).commit()

    def received(self, receiving: Receiving, tag: object) -> Any:
        delivery, receiving.delivery = receiving.delivery, None
        assert delivery is not None
        return delivery.build(self._allow_pickle, tag is ANY_TAG).commit()

    async def request(self, obj: object, tag: object, device: str | None, into: object) -> Any:
        requester, key = self._requester, request_tag(encode_tag(tag))
        target = target_for(device, into)
        return requester.result_of(
            await requester.exchange(requester.encode(obj), key, target, NEVER)
        )

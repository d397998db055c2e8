"""The blocking face of a streamed answer."""

from typing import Any, Self

from msgxfer.runtime.items import Items
from msgxfer.sync.calls import BlockingCalls
from msgxfer.tags import Tag


class AnswerStream:
    """The items of one call, from `Endpoint.stream`. Closing or dropping it ends the call.

    A timeout or Ctrl-C loses nothing, and the next item can be waited for again.
    """

    def __init__(
        self, items: Items, tag: Tag, timeout: float | None, calls: BlockingCalls, endpoint: object
    ) -> None:
        self._items = items
        self._tag = tag
        self._timeout = timeout
        self._calls = calls
        self._endpoint = endpoint  # Dropped, it would abort the connection.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self._calls.next_item(self._items, self._tag, self._timeout).committed
        except BaseException:
            del self  # Whoever keeps the traceback would keep the call going.
            raise

    def close(self) -> None:
        """Drop the items that are unread, and have the peer close its generator."""
        if not self._items.is_closed:
            self._calls.do_soon(self._items.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    __del__ = close

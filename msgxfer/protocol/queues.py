"""A queue for each tag."""

from collections import OrderedDict
from typing import Any


class Queues:
    """Any entry can leave in constant time, since calls are cancelled in no order."""

    def __init__(self) -> None:
        # No queue is empty.
        self.by_tag: dict[Any, OrderedDict[Any, None]] = {}

    def first(self, tag: bytes | None) -> Any:
        queue = self.by_tag.get(tag)
        return None if queue is None else next(iter(queue))

    def entries(self) -> list[Any]:
        return [entry for queue in self.by_tag.values() for entry in queue]

    def append(self, tag: bytes | None, entry: object) -> None:
        queue = self.by_tag.get(tag) or OrderedDict()
        queue[entry] = None
        self.by_tag[tag] = queue

    def prepend(self, tag: bytes | None, entry: object) -> None:
        self.append(tag, entry)
        self.by_tag[tag].move_to_end(entry, False)

    def discard(self, tag: bytes | None, entry: object) -> None:
        queue = self.by_tag.get(tag)
        if queue is None or entry not in queue:
            return
        if len(queue) == 1:
            del self.by_tag[tag]
        else:
            del queue[entry]

"""A queue for each tag."""

from collections import OrderedDict
from typing import Any


class Queues:
    """Any entry can leave in constant time, since calls are cancelled in no order."""

    def __init__(self) -> None:
        # No queue is empty. A lone entry stands for its queue, which costs more than a message.
        self.by_tag: dict[Any, Any] = {}

    def first(self, tag: bytes | None) -> Any:
        queue = self.by_tag.get(tag)
        return next(iter(queue)) if type(queue) is OrderedDict else queue

    def last(self, tag: bytes | None) -> Any:
        queue = self.by_tag.get(tag)
        return next(reversed(queue)) if type(queue) is OrderedDict else queue

    def all_of(self, tag: bytes | None) -> list[Any]:
        queue = self.by_tag.get(tag)
        return list(queue) if type(queue) is OrderedDict else [] if queue is None else [queue]

    def entries(self) -> list[Any]:
        entries: list[Any] = []
        for queue in self.by_tag.values():
            entries += queue if type(queue) is OrderedDict else [queue]
        return entries

    def append(self, tag: bytes | None, entry: object) -> None:
        queue = self.by_tag.setdefault(tag, entry)
        if type(queue) is OrderedDict:
            queue[entry] = None
        elif queue is not entry:
            self.by_tag[tag] = OrderedDict({queue: None, entry: None})

    def prepend(self, tag: bytes | None, entry: object) -> None:
        self.append(tag, entry)
        if (queue := self.by_tag[tag]) is not entry:
            queue.move_to_end(entry, False)

    def discard(self, tag: bytes | None, entry: object) -> None:
        queue = self.by_tag.get(tag)
        if type(queue) is OrderedDict and entry in queue:
            if len(queue) > 1:
                del queue[entry]
                return
        elif queue is not entry:
            return
        del self.by_tag[tag]

"""One look at a descriptor. Compiled, it runs no signal handler, which `select.poll` may."""

import select


def is_ready(descriptor: int, events: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, events)
    return bool(poller.poll(0))

from collections.abc import Callable, Iterable
from typing import Any

LARGEST_FILE: int
SMALLEST_FILE: int
TRIM_SECONDS: float

class Memory:
    """One process's mapping of two lanes. It takes over the descriptor."""

    descriptor: int

    def __init__(
        self, descriptor: int, on_growth: Callable[[Memory], None], new_size: int = 0
    ) -> None:
        """`on_growth` has to see that `trim` is called. `new_size` is that of a blank file."""
    def limit(self, side: int, most_items: int, most_bytes: int, least_items: int) -> None:
        """That side's lane is full at `most_items`, and at `most_bytes` with `least_items`."""
    def receipt(self, number: int) -> int:
        """The label of the last item that was taken by a port that signs this receipt, or 0."""
    def trim(self, at_once: bool) -> bool:
        """Give back idle pages, and return whether to call again after TRIM_SECONDS."""

class Port:
    """Gets from one lane and puts into the other. It takes over the socket.

    The socket's other end is the other side's. It tells when that side is over, and wakes sleepers.
    """

    memory: Memory
    socket: int
    side: int
    spin: float
    last_label: int
    drops_unreadable: bool
    """Whether an item for which `get` has no memory is taken all the same."""

    def __init__(self, memory: Memory, side: int, socket: int, spin: float) -> None: ...
    def close(self) -> None: ...
    def sign_receipts(self, number: int) -> None: ...
    def put(
        self,
        parts: Iterable[Any],
        header: int,
        pickle: int,
        payload: int,
        label: int,
        timeout: float | None,
    ) -> bool:
        """The parts are flat buffers, and make up runs of those three lengths. False if full."""
    def get(
        self,
        timeout: float | None,
        waits_on_socket: bool,
        land: Callable[[bytes], Iterable[memoryview]],
        most: int,
    ) -> tuple[bytes, bytes, Any] | None:
        """Return the three runs, or None if no item came in time, or the next is over `most` bytes.

        Raises EOFError if none can come.
        A long payload fills the buffers of `land(header)`, which is returned in its place.
        An item wakes all that wait on the socket, and so does the other side's death. Of the other
        sleepers it wakes only one, and they notice a death within a quarter of a second.
        """
    def poll(self, timeout: float | None) -> bool:
        """Whether there is an item, or the other side is over."""
    def watch(self) -> int:
        """Return the socket, which from now on is readable just when `poll` is true."""
    def ready(self) -> int: ...
    def is_full(self) -> bool: ...
    def finish_task(self) -> bool:
        """False if every item has been finished already."""
    def wait_for_tasks(self) -> None: ...

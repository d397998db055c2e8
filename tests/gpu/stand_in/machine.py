"""GPUs whose streams do nothing until somebody waits for them, and then only what is waited for.

So code that leaves out a wait always sees stale data, and a buffer that is reused early always
spoils its copy. A device pointer leads to a decoy: reading it from the host gives POISON, and
writing it is noticed.
"""

import asyncio
import bisect
import ctypes
import math
import mmap
import sys
import threading
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np

POISON = 0xDD
UNINITIALISED = 0xAA
LEGACY_HANDLES = (0, 1)
_PATIENCE = 30

current = None
"""The machine that is installed."""


class Allocation:
    def __init__(self, size, queue):
        self.size = size
        self.queue = queue
        self.decoy = np.full(size, POISON, np.uint8)
        self.truth = np.full(size, UNINITIALISED, np.uint8)
        self.address = self.decoy.ctypes.data
        self.is_free = False
        self.usable_from = Mark(queue, 0)


class Reservation:
    """Addresses for shared memory. `truth` is set while it is mapped, and `queue` once usable."""

    def __init__(self, size):
        self.size = size
        self._addresses = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.address = np.frombuffer(self._addresses, np.uint8).ctypes.data
        self.truth = self.queue = self.home = None
        self.is_free = False


class CopyFailed(RuntimeError):
    pass


class Queue:
    """A stream's work. Each step returns False if it can't run yet."""

    def __init__(self, device, is_blocking):
        self.device = device
        self.is_blocking = is_blocking
        self.steps = deque()
        self.finished = 0

    def mark(self):
        return Mark(self, self.finished + len(self.steps))


class Mark(NamedTuple):
    queue: Queue
    count: int

    def is_passed(self):
        return self.queue.finished >= self.count

    def reach(self):
        queue = self.queue
        while not self.is_passed():
            if queue.steps[0]() is False:
                return False
            queue.steps.popleft()
            queue.finished += 1
        return True


class Hold:
    """A kernel that runs until it is released."""

    def __init__(self, machine):
        self._machine = machine
        self.is_released = False
        self.reached = 0
        machine.holds.append(self)

    def __call__(self):
        self.reached += 1
        return self.is_released

    def release(self):
        with self._machine.changed:
            self.is_released = True
            self._machine.changed.notify_all()


def _allocate_in_stream_order():
    """The step of cudaMallocAsync. It is over in a moment, so waiting for it blocks nobody."""


class HostCopy(NamedTuple):
    direction: str
    nbytes: int
    is_pinned: bool
    queue: Queue


class _PerThread(threading.local):
    def __init__(self):
        self.device = 0
        self.has_context = self.is_relaxed = False
        self.pushed = []
        self.streams = {}
        self.entered_devices = []
        self.entered_streams = defaultdict(list)


class Machine:
    def __init__(self, devices):
        self.devices = devices
        self.thread = _PerThread()
        self.changed = threading.Condition()
        self.legacy = [Queue(device, True) for device in range(devices)]
        self.queues = {}
        self.events = []
        self.holds = []
        self.mistakes = []
        # What has happened, for tests to look at.
        self.is_driver_started = False
        self.contexts = set()
        self.host_copies = []
        self.pinned = []
        self.calls = Counter()
        self.handles = set()
        self.reservations = []
        # What tests may set.
        self.memory_limit = 0
        self.is_allocation_deferred = False
        self.polls_until_done = math.inf  # Polling an event this often counts as waiting for it.
        self.copy_hold = self.shared_copy_hold = None
        self.visible = list(range(devices))  # Which of the host's GPUs each index means.
        self.has_peer_access = True
        self.is_capturing = self.is_capturing_blocking_stream = self.maps_wrong_memory = False
        self.fails_after = {}  # By the driver's function, how many of its `calls` succeed.
        self.copies_until_failure = {"to host": math.inf, "to device": math.inf}
        self._allocations = []
        self._free = defaultdict(list)

    def mistake(self, text):
        """msgxfer may turn the exception into its own, so the test's end is told too."""
        self.mistakes.append(text)
        raise AssertionError(text)

    def check(self):
        blocks = [block for block in self._allocations if type(block) is Allocation]
        if any((block.decoy != POISON).any() for block in blocks):
            self.mistakes.append("the host wrote to a device pointer")
        assert not self.mistakes, self.mistakes

    def release_all(self):
        for hold in self.holds:
            hold.release()

    def pause_copies(self):
        """Until it is released, copies to and from the host start but don't finish."""
        self.copy_hold = Hold(self)
        return self.copy_hold

    def pause_shared_copies(self):
        """Likewise for copies to and from memory that processes share."""
        self.shared_copy_hold = Hold(self)
        return self.shared_copy_hold

    def shared_bytes(self):
        return sum(block.size for block in self.reservations if not block.is_free)

    def forbid_in_capture(self, what):
        if self.is_capturing and not self.thread.is_relaxed:
            self.mistake(f"{what} spoils another thread's capture of a graph")

    def context(self):
        """The thread's device, which now has a context."""
        self.is_driver_started = self.thread.has_context = True
        self.contexts.add(self.thread.device)
        return self.thread.device

    def forbid_on_event_loop(self, what):
        """Tests may block their own loop, but msgxfer may not."""
        frame = sys._getframe()
        while frame.f_globals["__name__"].startswith(__package__):
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("msgxfer") and asyncio._get_running_loop():
            self.mistake(f"{what} blocks the event loop")

    # Streams.

    def new_stream(self, is_blocking):
        with self.changed:
            handle = 1000 + len(self.queues)
            self.queues[handle] = Queue(self.context(), is_blocking)
        return handle

    def queue(self, handle):
        return self.legacy[self.context()] if handle in LEGACY_HANDLES else self.queues[handle]

    def enqueue(self, queue, step):
        with self.changed:
            legacy = self.legacy[queue.device]
            if queue is legacy:
                others = [q for q in self.queues.values() if q.device == queue.device]
            else:
                others = [legacy] if queue.is_blocking else []
            # The default stream and the blocking streams take turns.
            queue.steps.extend(q.mark().reach for q in others if q.is_blocking and q.steps)
            if step is not None:
                queue.steps.append(step)
            return queue.mark()

    def poll(self, mark, count):
        with self.changed:
            return mark.reach() if count >= self.polls_until_done else mark.is_passed()

    def wait(self, mark):
        with self.changed:
            if not mark.is_passed() and set(mark.queue.steps) != {_allocate_in_stream_order}:
                self.forbid_on_event_loop("waiting for a stream")
            if not self.changed.wait_for(mark.reach, _PATIENCE):
                self.mistake("a stream was waited for, and never released")

    # Memory.

    def allocate(self, size, queue):
        """As in CuPy's and PyTorch's pools, a freed block is at once reusable on its stream."""
        with self.changed:
            if self._free[queue, size]:
                block = self._free[queue, size].pop()
                block.is_free = False
                return block
            if self.memory_limit and size > self.memory_limit:
                raise MemoryError(f"Out of memory allocating {size:,} bytes")
            self.forbid_in_capture("allocating")
            block = Allocation(size, queue)
            if self.is_allocation_deferred:
                block.usable_from = self.enqueue(queue, _allocate_in_stream_order)
            bisect.insort(self._allocations, block, key=lambda block: block.address)
            return block

    def reserve(self, size):
        with self.changed:
            self.reservations.append(block := Reservation(size))
            bisect.insort(self._allocations, block, key=lambda block: block.address)
            return block

    def free(self, block):
        block.is_free = True
        self._free[block.queue, block.size].append(block)

    def find(self, address):
        with self.changed:
            index = bisect.bisect_right(self._allocations, address, key=lambda b: b.address) - 1
            block = self._allocations[index] if index >= 0 else None
        return block if block is not None and address < block.address + block.size else None

    def reach(self, queue, address, shape, dtype, strides=None):
        """What a step on `queue` finds at a device address. NumPy checks the bounds."""
        block = self.find(address)
        if block is None:
            self.mistake("a kernel was given a pointer that isn't a device's")
        if type(block) is Reservation:
            if block.truth is None or block.queue is None:
                self.mistake("shared memory was used while it wasn't mapped")
        elif not block.usable_from.is_passed():
            self.mistake("memory was used before its stream had allocated it")
        if block.is_free and block.queue is not queue:
            self.mistake("a stream used memory that had been freed on another")
        if block.queue.device != queue.device:
            self.mistake("a stream used another device's memory")
        return np.ndarray(shape, dtype, block.truth, address - block.address, strides)

    def copy(self, destination, source, nbytes, queue):
        """Queue a copy. As in CUDA, it doesn't keep either side alive."""

        def bytes_at(address):
            if self.find(address):
                return self.reach(queue, address, (nbytes,), np.uint8)
            return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)

        def step():
            bytes_at(destination)[:] = bytes_at(source)

        host = [address for address in (destination, source) if not self.find(address)]
        if not host:
            is_shared = Reservation in (type(self.find(destination)), type(self.find(source)))
            if is_shared and self.shared_copy_hold is not None:
                self.enqueue(queue, self.shared_copy_hold)
            self.enqueue(queue, step)
            return
        direction = "to host" if host[0] == destination else "to device"
        self.copies_until_failure[direction] -= 1
        if self.copies_until_failure[direction] < 0:
            raise CopyFailed
        is_pinned = any(0 <= host[0] - pin.ctypes.data <= pin.size - nbytes for pin in self.pinned)
        self.host_copies.append(HostCopy(direction, nbytes, is_pinned, queue))
        if self.copy_hold is not None:
            self.enqueue(queue, self.copy_hold)
        mark = self.enqueue(queue, step)
        if not is_pinned:
            self.wait(mark)

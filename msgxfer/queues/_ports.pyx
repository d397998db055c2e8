# cython: language_level=3, auto_pickle=False
"""Python's way into `_lanes.h`. `_ports.pyi` says what each name does.

No Python code runs while the shared lock is held, and nothing waits for the GIL then.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy
from posix.unistd cimport close

import errno
import os

cdef extern from "_transfers.h" nogil:
    const uint64_t MOST_SMALL, MOST_BYTES, KEPT, RECEIPTS
    const double IDLE_SECONDS
    ctypedef enum Outcome:
        DONE, NOT_NOW, NO_MEMORY, NO_CAPACITY
    ctypedef enum EventKind:
        ARRIVAL, ROOM, ALL_DONE
    ctypedef struct Event:
        pass
    ctypedef struct Spinner:
        double seconds
    ctypedef struct Item:
        uint64_t header, pickle, payload, label
    ctypedef struct Node:
        bint is_batch
    ctypedef struct LargeNode:
        pass
    ctypedef struct Lane:
        uint64_t items, ready, most_items, most_bytes, least_items, readers_closed, times_all_done
        int64_t undone
        bint is_watched, is_cut_off
        Event events[3]
    ctypedef struct Heap:
        uint64_t size, capacity
    ctypedef struct Shared:
        Lane lanes[2]
        Heap heap
        uint64_t *receipts
    ctypedef struct Mapping:
        pass
    ctypedef struct Store:
        Shared *shared
        Mapping mapping
    ctypedef struct Transfer:
        LargeNode *large
        uint64_t room, done

    double now()
    uint32_t count_of(Event *)
    void event_wait(Event *, uint32_t, double)
    bint event_spin(Event *, uint32_t, Spinner *, double, double)
    void unmap(Mapping *)
    uint64_t size_of(Item *)
    Node *node_at(Store *, uint64_t)
    Item *first_item(Node *)
    bint is_whole(LargeNode *)
    bint has_room(Lane *)
    int64_t unfinished(Lane *)
    void notify_if_all_done(Store *, Lane *)
    void notify_all(Store *)
    void silence_if_empty(Lane *, int)
    bint has_hung_up(int)
    bint wait_for_bell(int, double)
    Outcome store_open(Store *, int)
    int store_format(Store *, uint64_t)
    void prefetch_lane(Store *, Lane *)
    Outcome store_try_lock(Store *)
    Outcome store_lock_briefly(Store *)
    void store_unlock(Store *)
    Outcome store_grow(Store *, uint64_t, uint64_t)
    void store_trim(Store *, bint)
    bint holds_extra_memory(Store *)
    uint64_t sweep(Store *, Lane *, bint)
    char *begin_small(Store *, Lane *, Item *)
    void commit_small(Store *, Lane *, Item *, int)
    void remove_small(Store *, Lane *, Node *, int)
    bint begin_writing(Store *, Lane *, Item *, int, Transfer *)
    void end_writing(Store *, Lane *, LargeNode *, bint, int)
    void abandon_writing(LargeNode *)
    void begin_reading(Lane *, Node *, Transfer *)
    void end_reading(Store *, Lane *, LargeNode *, bint, int)
    void abandon_reading(LargeNode *)
    Outcome write_bytes(Store *, Transfer *, const char *, uint64_t)
    bint can_read_at_once(Transfer *, uint64_t)
    Outcome read_bytes(Store *, Transfer *, char *, uint64_t, double)

cdef extern from "<pthread.h>":
    int pthread_atfork(void *, void *, void (*)() noexcept nogil)

LARGEST_FILE, SMALLEST_FILE, TRIM_SECONDS = MOST_BYTES, KEPT, IDLE_SECONDS

cdef enum:
    # Getting the GIL back can take longer than a copy of this size.
    MOST_WITH_GIL = 1 << 18
    SIGNALS_EVERY = 1 << 25

# The lock is held for microseconds, unless its holder is stopped. No call times out on it sooner.
cdef double LOCK_GRACE = 1.0
# A reader that was killed isn't counted in `readers_closed`, so a writer also asks this often.
cdef double HANG_UP_CHECK_EVERY = 200e-6
# No answer can come before the other side has read what was sent, which lengthens the next spin.
cdef double SECONDS_PER_BYTE = 0.25e-9
cdef double MOST_READING = 10  # Times `spin`.

# A forked child lacks the thread that gives memory back.
cdef uint64_t generation = 1


cdef void count_fork() noexcept nogil:
    global generation
    generation += 1


pthread_atfork(NULL, NULL, count_fork)


cdef inline double deadline_of(timeout) except? -1:
    if timeout is None:
        return INFINITY
    cdef double seconds = timeout
    return now() + seconds if seconds > 0 else 0


@cython.final
@cython.no_gc_clear
cdef class Memory:
    cdef Store store
    cdef readonly int descriptor
    cdef object on_growth
    cdef uint64_t reported_in
    cdef object __weakref__

    def __cinit__(self, int descriptor, on_growth, uint64_t new_size=0):
        self.descriptor, self.on_growth = descriptor, on_growth
        self.check(store_open(&self.store, descriptor))
        cdef int error = store_format(&self.store, new_size) if new_size else 0
        if error:
            raise OSError(error, f"a queue's memory can't be set up: {os.strerror(error)}")

    def __dealloc__(self):
        if self.reported_in == generation:
            with nogil:
                store_trim(&self.store, True)
        unmap(&self.store.mapping)
        if self.on_growth is not None:
            close(self.descriptor)

    def limit(self, int side, uint64_t most_items, uint64_t most_bytes, uint64_t least_items):
        cdef Lane *lane = &self.store.shared.lanes[side & 1]
        lane.most_items, lane.most_bytes, lane.least_items = most_items, most_bytes, least_items

    def receipt(self, uint64_t number):
        if number >= RECEIPTS:
            raise ValueError(f"a pool can have at most {RECEIPTS} workers")
        return self.store.shared.receipts[number]

    def trim(self, bint at_once):
        self.reported_in = 0
        with nogil:
            store_trim(&self.store, at_once)
        if holds_extra_memory(&self.store):
            self.reported_in = generation
        return self.reported_in != 0

    cdef inline bint has_unreported_growth(self) noexcept:
        return self.reported_in != generation and holds_extra_memory(&self.store)

    cdef int report_growth(self) except -1:
        if self.has_unreported_growth():
            self.reported_in = generation
            try:
                self.on_growth(self)
            except BaseException:
                self.reported_in = 0
                raise
        return 0

    cdef int check(self, Outcome outcome) except -1:
        if outcome == NO_MEMORY:
            raise MemoryError("there is no memory, or no address space (ulimit -v), for the queue")
        if outcome == NO_CAPACITY:
            capacity = self.store.shared.heap.capacity
            limit = "the file size limit (ulimit -f)" if capacity < MOST_BYTES else "its limit"
            raise OSError(errno.EFBIG, f"the queue would grow past {limit} of {capacity} bytes")
        return 0

    cdef Outcome wait_for_lock(self) noexcept:
        """Like one more try, after waiting without the GIL until the lock was free."""
        cdef Outcome outcome
        with nogil:
            outcome = store_lock_briefly(&self.store)
            if outcome == DONE:
                store_unlock(&self.store)
        return store_try_lock(&self.store) if outcome == DONE else outcome

    cdef inline int lock(self, double deadline) except -1:
        """Returns whether it got the lock."""
        cdef Outcome outcome = store_try_lock(&self.store)
        if outcome == DONE:
            return True
        deadline = max(deadline, now() + LOCK_GRACE)
        while outcome == NOT_NOW and now() < deadline:
            PyErr_CheckSignals()
            outcome = self.wait_for_lock()
        self.check(outcome)
        return outcome == DONE

    cdef bint lock_to_finish(self, double deadline) noexcept:
        cdef Outcome outcome = store_try_lock(&self.store)
        while outcome == NOT_NOW and now() < deadline:
            outcome = self.wait_for_lock()
        return outcome == DONE

    cdef inline void unlock(self) noexcept:
        store_unlock(&self.store)


@cython.final
@cython.no_gc_clear
cdef class Port:
    cdef readonly Memory memory
    cdef readonly int socket
    cdef readonly int side
    cdef readonly uint64_t last_label
    cdef public bint drops_unreadable
    cdef Store *store
    cdef Lane *inward
    cdef Lane *outward
    cdef uint64_t *receipt
    cdef Spinner for_items, for_room
    cdef double reading_time, next_hang_up_check
    cdef uint64_t closes_seen

    def __cinit__(self, Memory memory not None, int side, int socket, double spin):
        self.memory, self.side, self.socket = memory, side & 1, socket
        self.store = &memory.store
        self.inward = &self.store.shared.lanes[self.side]
        self.outward = &self.store.shared.lanes[1 - self.side]
        self.receipt = &self.last_label
        self.for_items.seconds = self.for_room.seconds = spin

    def __dealloc__(self):
        if self.store != NULL:
            self.close_socket()

    @property
    def spin(self):
        return self.for_items.seconds

    def close(self):
        self.close_socket()

    cdef void close_socket(self) noexcept:
        if self.socket < 0:
            return
        # With the lock, no other thread is about to ring a number that is then another file's.
        cdef bint is_locked = self.memory.lock_to_finish(now() + LOCK_GRACE)
        cdef int socket = self.socket
        self.socket = -1
        if socket >= 0:
            close(socket)
        if is_locked:
            self.inward.readers_closed += 1
            notify_all(self.store)
            self.memory.unlock()

    cdef inline int check_open(self) except -1:
        if self.socket < 0:
            raise OSError("handle is closed")
        return 0

    def sign_receipts(self, uint64_t number):
        if number >= RECEIPTS:
            raise ValueError(f"a pool can have at most {RECEIPTS} workers")
        self.receipt = &self.store.shared.receipts[number]

    # Putting.

    def put(self, parts, uint64_t header, uint64_t pickle, uint64_t payload, label, timeout):
        cdef Item item = Item(header, pickle, payload, label)
        cdef uint64_t size = size_of(&item), heap_size
        cdef double deadline = deadline_of(timeout)
        cdef Transfer transfer
        cdef Outcome outcome
        cdef char *place
        prefetch_lane(self.store, self.outward)
        if size <= MOST_SMALL:
            parts = flat_parts(parts, size)
        while True:
            if not self.lock_with_room(deadline):
                return False
            if size > MOST_SMALL:
                if begin_writing(self.store, self.outward, &item, self.socket, &transfer):
                    self.memory.unlock()
                    self.write_large(&transfer, parts, size)
                    break
            else:
                place = begin_small(self.store, self.outward, &item)
                if place != NULL:
                    gather(place, parts)
                    commit_small(self.store, self.outward, &item, self.socket)
                    self.memory.unlock()
                    break
            heap_size = self.store.shared.heap.size
            self.memory.unlock()
            with nogil:
                outcome = store_grow(self.store, heap_size, size + sizeof(LargeNode))
            self.memory.check(outcome)
        self.reading_time = min(size * SECONDS_PER_BYTE, MOST_READING * self.for_items.seconds)
        self.memory.report_growth()
        return True

    cdef int lock_with_room(self, double deadline) except -1:
        cdef Event *room = &self.outward.events[<int>ROOM]
        cdef uint32_t seen = 0
        cdef bint has_waited = False
        while True:
            self.check_has_reader()
            if not self.memory.lock(deadline):
                return False
            if has_room(self.outward):
                return True
            # A process that died in mid-item may be holding a place.
            sweep(self.store, self.outward, not deadline or (has_waited and seen == count_of(room)))
            if has_room(self.outward):
                return True
            seen = count_of(room)
            self.memory.unlock()
            if now() >= deadline:
                return False
            with nogil:
                if has_waited or not event_spin(room, seen, &self.for_room, 0, deadline):
                    event_wait(room, seen, deadline)
            has_waited = True
            PyErr_CheckSignals()

    cdef inline int check_has_reader(self) except -1:
        self.check_open()
        cdef double time = now()
        cdef uint64_t closes = self.outward.readers_closed
        if time >= self.next_hang_up_check or closes != self.closes_seen:
            if has_hung_up(self.socket):
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
            self.next_hang_up_check, self.closes_seen = time + HANG_UP_CHECK_EVERY, closes
        return 0

    cdef int write_large(self, Transfer *transfer, parts, uint64_t size) except -1:
        cdef bint commits = False, is_locked
        try:
            for part in parts:
                self.write_part(transfer, part, size)
            if transfer.done != size:
                raise RuntimeError("the item changed size while it was being put")
            commits = True
        finally:
            is_locked = self.memory.lock_to_finish(INFINITY)
            if is_locked:
                end_writing(self.store, self.outward, transfer.large, commits, self.socket)
                self.memory.unlock()
            else:
                abandon_writing(transfer.large)
            if not commits:
                with nogil:
                    store_trim(self.store, True)
        return 0 if is_locked else self.memory.check(NO_MEMORY)

    cdef int write_part(self, Transfer *transfer, part, uint64_t size) except -1:
        cdef Py_buffer view
        cdef uint64_t done = 0, count
        cdef Outcome outcome
        PyObject_GetBuffer(part, &view, PyBUF_SIMPLE)
        try:
            if transfer.done + view.len > size:
                raise RuntimeError("the item changed size while it was being put")
            while done < <uint64_t>view.len:
                count = min(view.len - done, <uint64_t>SIGNALS_EVERY)
                if count <= transfer.room and count <= MOST_WITH_GIL:
                    outcome = write_bytes(self.store, transfer, <char *>view.buf + done, count)
                else:
                    with nogil:
                        outcome = write_bytes(self.store, transfer, <char *>view.buf + done, count)
                self.memory.check(outcome)
                PyErr_CheckSignals()
                done += count
        finally:
            PyBuffer_Release(&view)
        return 0

    # Getting.

    def get(self, timeout, bint waits_on_socket, land, uint64_t most):
        cdef double deadline = deadline_of(timeout)
        cdef Node *node
        while True:
            node = self.lock_with_item(deadline, waits_on_socket, True)
            if node == NULL:
                return None
            if size_of(first_item(node)) > most:
                self.memory.unlock()
                return None
            if node.is_batch:
                return self.take_small(node)
            taken = self.take_large(node, land, deadline)
            if taken is not None:
                return taken

    def poll(self, timeout):
        cdef double deadline = deadline_of(timeout)
        if self.lock_with_item(deadline, True, False) == NULL:
            return has_hung_up(self.socket)
        self.memory.unlock()
        return True

    cdef Node *lock_with_item(self, double deadline, bint waits_on_socket, bint takes) except? NULL:
        """Returns a node with the lock held, or NULL without it."""
        cdef Event *arrival = &self.inward.events[<int>ARRIVAL]
        cdef bint has_spun = False, is_over = False, was_cut_off
        cdef uint64_t offset
        cdef uint32_t seen
        cdef Node *node
        # Taking the lock to find nothing would only hold up the other side.
        seen = count_of(arrival)
        if deadline and not self.inward.items:
            has_spun = True
            with nogil:
                self.spin_for_item(seen, deadline)
        while True:
            prefetch_lane(self.store, self.inward)
            PyErr_CheckSignals()
            self.check_open()
            self.memory.report_growth()
            if not self.memory.lock(deadline):
                return NULL
            offset = sweep(self.store, self.inward, False)
            if offset:
                node = node_at(self.store, offset)
                if node.is_batch or is_whole(<LargeNode *>node) or (takes and now() < deadline):
                    if not self.memory.has_unreported_growth():
                        return node
                    self.memory.unlock()
                    continue
            if is_over:
                was_cut_off = self.inward.is_cut_off
                self.inward.is_cut_off = was_cut_off and not takes
                self.memory.unlock()
                if not takes:
                    return NULL
                raise OSError("got end of file during message") if was_cut_off else EOFError()
            seen = count_of(arrival)
            if waits_on_socket and has_spun:
                silence_if_empty(self.inward, self.socket)
            self.memory.unlock()
            if now() >= deadline:
                return NULL
            with nogil:
                if not has_spun:
                    has_spun = True
                    self.spin_for_item(seen, deadline)
                elif waits_on_socket:
                    is_over = wait_for_bell(self.socket, deadline)
                else:
                    is_over = has_hung_up(self.socket)
                    if not is_over:
                        event_wait(arrival, seen, deadline)

    cdef void spin_for_item(self, uint32_t seen, double deadline) noexcept nogil:
        cdef Event *arrival = &self.inward.events[<int>ARRIVAL]
        event_spin(arrival, seen, &self.for_items, self.reading_time, deadline)
        self.reading_time = 0

    cdef tuple take_small(self, Node *batch):
        """Releases the lock."""
        cdef Item *item = first_item(batch)
        cdef char *data = <char *>(item + 1)
        try:
            header = PyBytes_FromStringAndSize(data, item.header)
            pickle = PyBytes_FromStringAndSize(data + item.header, item.pickle)
            payload = PyBytes_FromStringAndSize(data + item.header + item.pickle, item.payload)
            self.last_label = self.receipt[0] = item.label
            remove_small(self.store, self.inward, batch, self.socket)
        finally:
            self.memory.unlock()
        return header, pickle, payload

    cdef tuple take_large(self, Node *node, land, double deadline):
        """Releases the lock. Returns None if it gave up on following the writer."""
        cdef Item item = first_item(node)[0]
        cdef Transfer transfer
        cdef bint takes = False, is_locked
        self.last_label = self.receipt[0] = item.label
        begin_reading(self.inward, node, &transfer)
        self.memory.unlock()
        try:
            taken = self.read_large(&transfer, &item, land, deadline)
            takes = taken is not None
        except Exception:
            takes = self.drops_unreadable
            raise
        finally:
            if not takes:
                self.last_label = self.receipt[0] = 0
            is_locked = self.memory.lock_to_finish(INFINITY)
            if is_locked:
                end_reading(self.store, self.inward, transfer.large, takes, self.socket)
                self.memory.unlock()
            else:
                abandon_reading(transfer.large)
        return taken

    cdef tuple read_large(self, Transfer *transfer, Item *item, land, double deadline):
        header = PyBytes_FromStringAndSize(NULL, item.header)
        pickle = PyBytes_FromStringAndSize(NULL, item.pickle)
        if not self.read(transfer, PyBytes_AS_STRING(header), item.header, deadline):
            return None
        if not self.read(transfer, PyBytes_AS_STRING(pickle), item.pickle, deadline):
            return None
        if not item.payload:
            return header, pickle, b""
        cdef Py_buffer view
        landing = land(header)
        for window in landing:
            PyObject_GetBuffer(window, &view, PyBUF_WRITABLE)
            try:
                if transfer.done + view.len > size_of(item):
                    raise RuntimeError("an item is shorter than its header says")
                if not self.read(transfer, <char *>view.buf, view.len, deadline):
                    return None
            finally:
                PyBuffer_Release(&view)
        return header, pickle, landing

    cdef int read(self, Transfer *transfer, char *place, uint64_t left, double deadline) except -1:
        cdef uint64_t count
        cdef Outcome outcome
        while left:
            count = min(left, <uint64_t>SIGNALS_EVERY)
            if count <= MOST_WITH_GIL and can_read_at_once(transfer, count):
                outcome = read_bytes(self.store, transfer, place, count, deadline)
            else:
                with nogil:
                    outcome = read_bytes(self.store, transfer, place, count, deadline)
            self.memory.check(outcome)
            if outcome == NOT_NOW:
                return False
            PyErr_CheckSignals()
            place += count
            left -= count
        return True

    # Looking.

    def watch(self):
        self.check_open()
        self.memory.lock(INFINITY)
        self.inward.is_watched = True
        silence_if_empty(self.inward, self.socket)
        self.memory.unlock()
        return self.socket

    def ready(self):
        self.memory.report_growth()
        self.memory.lock(INFINITY)
        sweep(self.store, self.inward, False)
        cdef uint64_t count = self.inward.ready
        self.memory.unlock()
        return count

    def is_full(self):
        self.memory.lock(INFINITY)
        sweep(self.store, self.inward, not has_room(self.inward))
        cdef bint is_full = not has_room(self.inward)
        self.memory.unlock()
        return is_full

    def finish_task(self):
        self.memory.lock(INFINITY)
        cdef bint has_task = unfinished(self.inward) > 0
        self.inward.undone -= has_task
        notify_if_all_done(self.store, self.inward)
        self.memory.unlock()
        return has_task

    def wait_for_tasks(self):
        cdef Event *all_done = &self.inward.events[<int>ALL_DONE]
        cdef uint64_t first_seen = self.inward.times_all_done
        cdef uint32_t seen
        cdef bint is_done
        while True:
            self.memory.lock(INFINITY)
            sweep(self.store, self.inward, False)
            is_done = unfinished(self.inward) <= 0 or self.inward.times_all_done != first_seen
            seen = count_of(all_done)
            self.memory.unlock()
            if is_done:
                return
            with nogil:
                event_wait(all_done, seen, INFINITY)
            PyErr_CheckSignals()


cdef list flat_parts(parts, uint64_t size):
    """The parts as objects whose copying can't fail or run Python code."""
    cdef list flat = []
    for part in parts:
        # An iterator may reuse the memory of its last part.
        if type(part) is memoryview and type(parts) is list and part.c_contiguous:
            size -= PyMemoryView_GET_BUFFER(part).len
        else:
            part = part if type(part) is bytes else bytes(part)
            size -= len(<bytes>part)
        flat.append(part)
    if size:
        raise RuntimeError("the item changed size while it was being put")
    return flat


cdef inline void gather(char *place, list parts) noexcept:
    cdef Py_buffer *view
    for part in parts:
        if type(part) is bytes:
            memcpy(place, PyBytes_AS_STRING(part), len(<bytes>part))
            place += len(<bytes>part)
        else:
            view = PyMemoryView_GET_BUFFER(part)
            memcpy(place, view.buf, view.len)
            place += view.len

# cython: language_level=3, auto_pickle=False
"""Two single-producer, single-consumer byte rings in one shared mapping.

The peer can write anything into the mapping. So each side keeps its own position privately, and
checks the other's before using it. docs/wire-format.md has the layout.
"""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport _SC_PAGESIZE, sysconf

from msgxfer.errors import ProtocolError
from msgxfer.protocol.wire import StreamEnded

cdef extern from *:
    """
    #include <sched.h>
    #include <sys/mman.h>
    #include <sys/socket.h>
    /* Sequential consistency: a sleeper sets its flag and then reads the position, while the
       other side sets the position and then reads the flag. One must see the other. */
    #define shared_load(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
    #define shared_store(p, v) __atomic_store_n(p, v, __ATOMIC_SEQ_CST)
    #define shared_swap(p, v) __atomic_exchange_n(p, v, __ATOMIC_SEQ_CST)
    #define press_doorbell(fd) ((void)send(fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL))
    #define prefetch(p) __builtin_prefetch(p)
    #ifdef MADV_REMOVE
    #define free_pages(at, size) ((void)madvise(at, size, MADV_REMOVE))
    #else
    #define free_pages(at, size) ((void)0)
    #endif
    #if defined(__x86_64__) || defined(__i386__)
    #define relax() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define relax() __asm__ __volatile__("yield")
    #else
    #define relax() ((void)0)
    #endif
    """
    uint64_t shared_load(uint64_t *) nogil
    void shared_store(uint64_t *, uint64_t) nogil
    uint64_t shared_swap(uint64_t *, uint64_t) nogil
    void press_doorbell(int) nogil
    void free_pages(void *, size_t) nogil
    void prefetch(void *) nogil
    void relax() nogil
    int sched_yield() nogil

cdef extern from "_ring_copy.h":
    ctypedef struct CopyTuner:
        pass
    void copy_into_ring(CopyTuner *, char *, const char *, size_t) nogil
    void copy_from_ring(CopyTuner *, char *, const char *, size_t, size_t) nogil

cdef enum:
    # Publishing this often lets the two sides copy at the same time.
    STEP = 16384
    CONTROL = 4096
    CACHE_LINE = 64
    LEAST_CAPACITY = 1 << 18
    # Shared words that change at different times are 128 bytes apart, so as to share no cache line.
    WORDS_APART = 16
    # Polls before the GIL is released, which can take long to get back.
    QUICK_POLLS = 256
    # How often a writer looks whether it can go back to the ring's start.
    REWIND_EVERY = 2048

cdef double LONGEST_IDLE_YIELD = 3e-6

CONTROL_BYTES = CONTROL


cdef struct Ring:
    char *data
    uint64_t *head
    uint64_t *origin
    uint64_t *tail
    uint64_t *reader_asleep
    uint64_t *writer_asleep


cdef Ring ring_at(char *base, uint64_t capacity, int index) noexcept:
    cdef uint64_t *words = <uint64_t *>base + index * 4 * WORDS_APART
    return Ring(
        base + CONTROL + index * capacity,
        words,
        words + 1,
        words + WORDS_APART,
        words + 2 * WORDS_APART,
        words + 3 * WORDS_APART,
    )


cdef inline double clock() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9


cdef void free_whole_pages(char *start, uint64_t size) noexcept:
    cdef uintptr_t mask = sysconf(_SC_PAGESIZE) - 1
    cdef uintptr_t first = (<uintptr_t>start + mask) & ~mask
    cdef uintptr_t end = (<uintptr_t>start + size) & ~mask
    if first < end:
        free_pages(<void *>first, end - first)


cdef class RingPair:
    cdef char *base
    cdef uint64_t capacity
    cdef uint64_t limit
    cdef int doorbell
    cdef Ring out
    cdef Ring into
    cdef CopyTuner write_tuner
    cdef CopyTuner read_tuner
    cdef readonly uint64_t written
    cdef uint64_t published
    cdef uint64_t known_tail
    cdef uint64_t consumed
    cdef uint64_t known_head
    # The positions that lie at the start of each ring.
    cdef uint64_t out_origin
    cdef uint64_t in_origin
    cdef uint64_t rewind_at
    # How many bytes the last read that failed was waiting for.
    cdef uint64_t wanted
    # Whether another thread ran when this one last offered its core.
    cdef bint shares_core
    cdef public bint peer_gone

    def __init__(self, int memory, uint64_t capacity, int side, int doorbell):
        if self.base != NULL or side not in (0, 1):
            raise ValueError("a RingPair is mapped once, as side 0 or 1")
        if capacity < LEAST_CAPACITY or capacity > 1 << 30 or capacity & (capacity - 1):
            raise ValueError(f"a ring can't hold {capacity} bytes")
        cdef void *base = mmap(
            NULL, CONTROL + 2 * capacity, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0
        )
        if base == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.base = <char *>base
        self.capacity = capacity
        # The rest is a reserve, so that a close fits even after a cancelled record.
        self.limit = capacity // 2 - STEP
        self.doorbell = doorbell
        self.out = ring_at(self.base, capacity, side)
        self.into = ring_at(self.base, capacity, 1 - side)
        self.wanted = 1

    def __dealloc__(self):
        if self.base != NULL:
            munmap(self.base, CONTROL + 2 * self.capacity)

    def unmap(self):
        if self.base != NULL:
            munmap(self.base, CONTROL + 2 * self.capacity)
            self.base = NULL

    def use_reserve(self):
        self.limit = self.capacity

    def trim(self):
        """Free the outgoing ring's pages that hold nothing unread, and return what is unread.

        The reader looks only from its tail to the head, and the rest is the writer's alone. So
        this is as safe as writing zeros there, whatever the reader is doing.
        """
        if self.base == NULL:
            return 0
        self.refresh_tail()
        cdef uint64_t offset = self.write_offset()
        cdef uint64_t room = self.capacity - (self.written - self.known_tail)
        cdef uint64_t first = min(room, self.capacity - offset)
        free_whole_pages(self.out.data + offset, first)
        free_whole_pages(self.out.data, room - first)
        return self.capacity - room

    def confirmed(self):
        self.check_mapped()
        self.refresh_tail()
        return self.known_tail

    def write(self, buffers):
        cdef Py_buffer view
        cdef uint64_t start = self.written
        cdef bint whole
        self.check_mapped()
        if self.peer_gone:
            return 0
        if self.written >= self.rewind_at:
            self.rewind_if_empty()
        for buffer in buffers:
            PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE)
            try:
                whole = self.copy_in(<char *>view.buf, view.len)
            finally:
                PyBuffer_Release(&view)
            if not whole:
                break
        self.publish()
        return self.written - start

    def read(self, uint64_t count):
        self.check_mapped()
        if self.available(count) < count:
            self.starve(count)
            return None
        data = PyBytes_FromStringAndSize(NULL, count)
        self.copy_out(PyBytes_AS_STRING(data), count, count)
        return data

    def read_into(self, place, uint64_t start, uint64_t stop):
        cdef Py_buffer view
        cdef uint64_t position = start
        cdef uint64_t step
        self.check_mapped()
        PyObject_GetBuffer(place, &view, PyBUF_WRITABLE)
        try:
            if start > stop or stop > <uint64_t>view.len:
                raise ValueError("the range is outside the buffer")
            while position < stop:
                step = min(self.available(1), stop - position, <uint64_t>STEP)
                if step == 0:
                    break
                self.copy_out(<char *>view.buf + position, step, view.len - position)
                position += step
        finally:
            PyBuffer_Release(&view)
        if position == start:
            self.starve(1)
        return position - start

    def spin(self, bint reading, bint writing, double seconds):
        """False may also mean that it came too late, since the core was wanted elsewhere."""
        cdef double now, before, deadline
        cdef bint found = False
        self.check_mapped()
        if self.can_go_on(reading, writing):
            self.warm_up()
            return True
        if not seconds:
            return False
        deadline = clock() + seconds
        if not self.shares_core and self.poll(reading, writing, QUICK_POLLS):
            return True
        with nogil:
            while not found:
                before = clock()
                # With more processes than cores, the peer then runs at once and needs no wake-up.
                sched_yield()
                now = clock()
                self.shares_core = now - before > LONGEST_IDLE_YIELD
                if now > deadline:
                    break
                found = self.poll(reading, writing, 1 if self.shares_core else 32)
        return found

    def arm(self, bint reading, bint writing):
        """Ask for the doorbell. Returns False if there is no need to wait for it."""
        self.check_mapped()
        if reading:
            shared_store(self.into.reader_asleep, 1)
        if writing:
            shared_store(self.out.writer_asleep, 1)
        return not (self.can_go_on(reading, writing) or (reading and self.peer_gone))

    def disarm(self):
        self.check_mapped()
        if shared_load(self.into.reader_asleep):
            shared_store(self.into.reader_asleep, 0)
        if shared_load(self.out.writer_asleep):
            shared_store(self.out.writer_asleep, 0)

    cdef inline int check_mapped(self) except -1:
        if self.base == NULL:
            raise StreamEnded("the shared memory is unmapped")
        return 0

    cdef inline bint can_go_on(self, bint reading, bint writing) noexcept nogil:
        # An impossible position also passes, and the read or write that follows reports it.
        if reading and shared_load(self.into.head) - self.consumed >= self.wanted:
            return True
        cdef uint64_t used
        if writing:
            used = self.written - shared_load(self.out.tail)
            return used <= self.limit - STEP or used > self.capacity
        return False

    cdef inline void warm_up(self) noexcept:
        """A loop looks at many rings before it reads one, so their cache misses can overlap."""
        cdef uint64_t ahead
        for ahead in (0, CACHE_LINE, 2 * CACHE_LINE):
            prefetch(self.into.data + self.read_offset() + ahead)
            prefetch(self.out.data + self.write_offset() + ahead)

    cdef bint poll(self, bint reading, bint writing, int rounds) noexcept nogil:
        cdef int _round
        for _round in range(rounds):
            if self.can_go_on(reading, writing):
                return True
            relax()
        return False

    cdef int refresh_tail(self) except -1:
        cdef uint64_t tail = shared_load(self.out.tail)
        if tail - self.known_tail > self.published - self.known_tail:
            raise ProtocolError("the ring's read position is impossible")
        self.known_tail = tail
        return 0

    cdef inline uint64_t write_offset(self) noexcept:
        return (self.written - self.out_origin) & (self.capacity - 1)

    cdef inline uint64_t read_offset(self) noexcept:
        return (self.consumed - self.in_origin) & (self.capacity - 1)

    cdef int rewind_if_empty(self) except -1:
        """Keeps light traffic in one page, which stays cached, while the others are never touched."""
        self.rewind_at = self.written + REWIND_EVERY
        self.refresh_tail()
        if self.known_tail == self.written:
            self.out_origin = self.written
            shared_store(self.out.origin, self.written)
        return 0

    cdef bint copy_in(self, char *source, uint64_t size) except -1:
        cdef uint64_t count, offset
        while size:
            offset = self.write_offset()
            count = min(size, <uint64_t>STEP, self.capacity - offset)
            if self.written + count - self.known_tail > self.limit:
                self.refresh_tail()
                count = min(count, self.limit - (self.written - self.known_tail))
                if count == 0:
                    return False
            copy_into_ring(&self.write_tuner, self.out.data + offset, source, count)
            self.written += count
            source += count
            size -= count
            if self.written - self.published >= STEP:
                self.publish()
        return True

    cdef inline void publish(self) noexcept:
        if self.published == self.written:
            return
        self.published = self.written
        shared_store(self.out.head, self.written)
        if shared_load(self.out.reader_asleep) and shared_swap(self.out.reader_asleep, 0):
            press_doorbell(self.doorbell)

    cdef inline uint64_t available(self, uint64_t enough) except? 0:
        cdef uint64_t head
        if self.known_head - self.consumed < enough:
            head = shared_load(self.into.head)
            if head < self.known_head or head - self.consumed > self.capacity:
                raise ProtocolError("the ring's write position is impossible")
            self.known_head = head
            # It can't change again before all up to this head has been read.
            self.in_origin = shared_load(self.into.origin)
        return self.known_head - self.consumed

    cdef inline void copy_out(self, char *destination, uint64_t count, uint64_t room) noexcept:
        cdef uint64_t offset = self.read_offset()
        cdef uint64_t first = min(count, self.capacity - offset)
        copy_from_ring(&self.read_tuner, destination, self.into.data + offset, first, room)
        if first < count:
            memcpy(destination + first, self.into.data, count - first)
        self.consumed += count
        self.wanted = 1
        shared_store(self.into.tail, self.consumed)
        # A writer that is woken for every few bytes would do nothing but sleep and wake.
        if (
            shared_load(self.into.writer_asleep)
            and shared_load(self.into.head) - self.consumed <= self.capacity // 4
            and shared_swap(self.into.writer_asleep, 0)
        ):
            press_doorbell(self.doorbell)

    cdef int starve(self, uint64_t wanted) except -1:
        if self.peer_gone:
            raise StreamEnded("it died or aborted")
        self.wanted = wanted
        return 0

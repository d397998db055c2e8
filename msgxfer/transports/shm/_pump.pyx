# cython: language_level=3, auto_pickle=False
"""Threads that move a run of buffers through pipes, one equal slice of it through each.

They aren't Python threads, since each would wait for the GIL after every megabyte.
"""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport uint64_t
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.types cimport pid_t
from posix.unistd cimport getpid, read, write

import os

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t *, void *, void *(*)(void *) noexcept nogil, void *)
    int pthread_join(pthread_t, void **)
    int pthread_sigmask(int, const sigset_t *, sigset_t *)

cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events
        short revents
    enum:
        POLLIN
        POLLOUT
    int poll(pollfd *, unsigned long, int)

cdef extern from * nogil:
    """
    #include <fcntl.h>
    #include <sys/uio.h>
    #define shared_add(p, n) __atomic_add_fetch(p, n, __ATOMIC_SEQ_CST)
    #ifdef __linux__
    #define name_this_thread() ((void)pthread_setname_np(pthread_self(), "msgxfer-pump"))
    #define lend_pages(fd, at, size) vmsplice(fd, &(struct iovec){at, size}, 1, SPLICE_F_NONBLOCK)
    #else
    #define name_this_thread() ((void)0)
    #define lend_pages(fd, at, size) (errno = ENOSYS, -1)
    #endif
    """
    uint64_t shared_add(uint64_t *, uint64_t)
    void name_this_thread()
    ssize_t lend_pages(int, void *, size_t)

cdef enum:
    MOST_THREADS = 8
    # Bounds how long stopping takes.
    STEP = 1 << 20

MOST_PIPES = MOST_THREADS


cdef struct Job:
    bint is_feeding
    # An eventfd. Once it is readable every thread stops.
    int over
    uint64_t size
    uint64_t moved


cdef struct Slice:
    Job *job
    int pipe
    # The next byte is `offset` bytes past the start of this buffer, perhaps in a later one.
    Py_buffer *buffer
    uint64_t offset
    uint64_t size


cdef void signal_over(Job *job) noexcept nogil:
    cdef uint64_t one = 1
    write(job.over, &one, sizeof(one))


cdef ssize_t step(Slice *part) noexcept nogil:
    """Returns how many bytes moved, or -1 if no more will."""
    cdef Job *job = part.job
    while part.offset >= <uint64_t>part.buffer.len:
        part.offset -= part.buffer.len
        part.buffer += 1
    cdef char *start = <char *>part.buffer.buf + part.offset
    cdef size_t size = min(part.size, part.buffer.len - part.offset, <uint64_t>STEP)
    cdef ssize_t count
    cdef pollfd[2] waits
    waits[0] = pollfd(job.over, POLLIN, 0)
    waits[1] = pollfd(part.pipe, POLLOUT if job.is_feeding else POLLIN, 0)
    if poll(waits, 2, -1) < 0:
        count = -1
    elif waits[0].revents:
        return -1
    elif job.is_feeding:
        count = lend_pages(part.pipe, start, size)
    else:
        count = read(part.pipe, start, size)
    if count < 0 and (errno == EAGAIN or errno == EINTR):
        return 0
    return count if count > 0 else -1


cdef void *run(void *argument) noexcept nogil:
    cdef Slice *part = <Slice *>argument
    cdef ssize_t count
    name_this_thread()
    while part.size:
        count = step(part)
        if count < 0 or shared_add(&part.job.moved, count) == part.job.size:
            signal_over(part.job)
            break
        part.offset += count
        part.size -= count
    return NULL


cdef class Pump:
    """Feeds the pipes with the buffers' pages, or fills the buffers from them.

    The eventfd `over` is signalled when everything has moved, or when something has failed. The
    descriptors are non-blocking, and must stay open until `stop` has returned.
    """

    cdef Py_buffer *views
    cdef Py_ssize_t held
    cdef Job job
    cdef Slice[MOST_THREADS] slices
    cdef pthread_t[MOST_THREADS] threads
    cdef int running
    # A forked child has none of the threads.
    cdef pid_t owner

    def __cinit__(self, list buffers, pipes, int over, bint is_feeding):
        cdef uint64_t start, stop
        cdef int index, count = len(pipes)
        if not 0 < count <= MOST_THREADS:
            raise ValueError(f"a pump can't have {count} pipes")
        self.job = Job(is_feeding, over, 0, 0)
        self.views = <Py_buffer *>PyMem_Calloc(len(buffers), sizeof(Py_buffer))
        if not self.views:
            raise MemoryError
        for buffer in buffers:
            PyObject_GetBuffer(
                buffer, &self.views[self.held], PyBUF_SIMPLE if is_feeding else PyBUF_WRITABLE
            )
            self.job.size += self.views[self.held].len
            self.held += 1
        self.owner = getpid()
        for index in range(count):
            start = self.job.size * index // count
            stop = self.job.size * (index + 1) // count
            self.slices[index] = Slice(&self.job, pipes[index], self.views, start, stop - start)
        cdef int failure = self.start(count)
        if failure:
            self.finish()
            raise OSError(failure, os.strerror(failure))

    def __dealloc__(self):
        self.finish()
        PyMem_Free(self.views)

    @property
    def moved(self):
        return shared_add(&self.job.moved, 0)

    def stop(self):
        """Once this returns, the threads have ended and the buffers are released."""
        self.finish()

    cdef int start(self, int count) noexcept:
        cdef sigset_t every, before
        cdef int failure = 0
        # The threads inherit this mask, which leaves signals to the threads that Python knows.
        sigfillset(&every)
        pthread_sigmask(SIG_SETMASK, &every, &before)
        while self.running < count and not failure:
            failure = pthread_create(
                &self.threads[self.running], NULL, run, &self.slices[self.running]
            )
            self.running += not failure
        pthread_sigmask(SIG_SETMASK, &before, NULL)
        return failure

    cdef void finish(self) noexcept:
        cdef int index
        if self.running and self.owner == getpid():
            signal_over(&self.job)
            for index in range(self.running):
                pthread_join(self.threads[index], NULL)
        self.running = 0
        while self.held:
            self.held -= 1
            PyBuffer_Release(&self.views[self.held])

# cython: language_level=3
"""The compiled form of `polling.py`."""

from libc.errno cimport EINTR, errno

cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events
    int poll(pollfd *descriptors, unsigned long count, int timeout)


cpdef bint is_ready(int descriptor, short events) noexcept:
    cdef pollfd one
    cdef int count
    one.fd, one.events = descriptor, events
    with nogil:
        count = poll(&one, 1, 0)
        while count < 0 and errno == EINTR:
            count = poll(&one, 1, 0)
    return count > 0

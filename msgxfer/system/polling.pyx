# cython: language_level=3
"""The compiled form of `polling.py`."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EAGAIN, EINTR, errno

cdef extern from "<sys/socket.h>" nogil:
    ssize_t recv(int descriptor, void *place, size_t limit, int flags)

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


cpdef bytes read_some(int descriptor, Py_ssize_t limit):
    """Raising BlockingIOError would cost several times what the system call does."""
    cdef bytes data = PyBytes_FromStringAndSize(NULL, limit)
    cdef char *place = PyBytes_AS_STRING(data)
    cdef ssize_t count
    with nogil:
        count = recv(descriptor, place, limit, 0)
    if count >= 0:
        return data[:count]
    if errno != EAGAIN and errno != EINTR:
        PyErr_SetFromErrno(OSError)
    return None

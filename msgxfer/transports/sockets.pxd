cimport cython

from msgxfer.system.polling cimport is_ready, read_some
from msgxfer.transports.bursts cimport Bursts

cdef class SocketStream:
    cdef readonly bint is_tcp
    cdef public object name, chunk_bytes
    cdef readonly long long written
    cdef public bint _starved
    cdef object _socket, _descriptor, _break, _reactor, _on_ready, _watchdog, _receipt
    cdef Bursts _bursts
    cdef bytes _ahead
    cdef Py_ssize_t _ahead_start
    cdef long long _watched
    cdef bint _reading, _writing, _has_peer_ended

    @cython.locals(start=Py_ssize_t, data=bytes)
    cpdef read(self, Py_ssize_t count)
    @cython.locals(first=Py_ssize_t, count=Py_ssize_t)
    cpdef read_into(self, place, Py_ssize_t start, Py_ssize_t stop)
    @cython.locals(events=int, deadline=double)
    cpdef spin(self, bint reading, bint writing, double seconds)
    cpdef _send(self, buffers)
    cpdef _receive(self, limit)
    cpdef _receive_into(self, view)
    cdef _watch(self, bint reading, bint writing)

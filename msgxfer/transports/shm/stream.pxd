cimport cython

from msgxfer.transports.shm.doorbell cimport Doorbell

@cython.final
cdef class RingStream:
    cdef readonly object wire
    cdef Doorbell _doorbell
    cdef object _descriptor, _reactor, _trim_timer, _trim_from, __weakref__

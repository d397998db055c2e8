cimport cython

from msgxfer.driver cimport Driver
from msgxfer.protocol.incoming cimport Incoming
from msgxfer.protocol.session cimport Session

@cython.final
cdef class Receiver:
    cdef Driver _driver
    cdef Session _session
    cdef object _allow_pickle

    cdef _build(self, Incoming message, landing)

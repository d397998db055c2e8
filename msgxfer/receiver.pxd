cimport cython

from msgxfer.driver cimport Driver
from msgxfer.payload cimport Landing, Target
from msgxfer.protocol.incoming cimport Incoming
from msgxfer.protocol.session cimport Session

@cython.final
cdef class Receiver:
    cdef Driver _driver
    cdef Session _session
    cdef bint _allow_pickle

    @cython.locals(message=Incoming)
    cpdef receive_now(self, bytes key, Target target)
    cdef _result(self, bytes key, Incoming message, Landing landing)

cimport cython

from msgxfer.runtime.driver cimport Driver
from msgxfer.payload cimport Sink, Target
from msgxfer.protocol.session cimport Session
from msgxfer.tags cimport encode_tag

@cython.final
cdef class Receiver:
    cdef readonly long long taken
    cdef Driver _driver
    cdef Session _session
    cdef bint _allow_pickle

    @cython.locals(key=bytes, sink=Sink)
    cpdef receive_now(self, tag, Target target, double deadline=*)
    cdef _result(self, bytes key, bytes tag, Sink sink)

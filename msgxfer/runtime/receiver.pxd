cimport cython

from msgxfer.runtime.driver cimport Driver
from msgxfer.payload cimport Sink, Target
from msgxfer.protocol.call_tags cimport users_tag
from msgxfer.protocol.inbox cimport Receive
from msgxfer.protocol.session cimport Session
from msgxfer.system.intrinsics cimport monotonic
from msgxfer.tags cimport encode_tag

@cython.final
cdef class Receiver:
    cdef readonly long long taken, label
    cdef Driver _driver
    cdef Session _session
    cdef bint _allow_pickle

    cpdef receive_now(self, tag, Target target, double deadline=*)
    @cython.locals(sink=Sink)
    cpdef take_now(self, bytes key, Target target, double deadline)
    cdef _result(self, bytes key, bytes tag, long long label, Sink sink)

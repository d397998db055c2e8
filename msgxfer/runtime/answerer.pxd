cimport cython

from msgxfer.protocol.call_tags cimport answer_tag
from msgxfer.protocol.outgoing cimport Outgoing
from msgxfer.protocol.session cimport Session
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.receiver cimport Receiver
from msgxfer.runtime.sender cimport Sender

cdef long long RESULT

@cython.final
cdef class Answerer:
    cdef readonly bytes key
    cdef readonly object name
    cdef Driver _driver
    cdef Session _session
    cdef dict _open
    cdef Sender _sender
    cdef Receiver _receiver

    cpdef accept(self)
    cpdef bint is_wanted(self, number)
    cpdef encode(self, result)
    cpdef Outgoing answer(self, number, encoded, bint is_fixed)
    @cython.locals(outgoing=Outgoing)
    cdef Outgoing _send(self, number, tuple encoded, long long label)

cpdef fixed(encoded)
cdef bint _may_change(list parts)

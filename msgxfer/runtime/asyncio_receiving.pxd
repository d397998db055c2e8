cimport cython

from msgxfer.protocol.inbox cimport Receive
from msgxfer.runtime.delivery cimport Delivery
from msgxfer.runtime.receiver cimport Receiver

@cython.final
@cython.freelist(8)
cdef class Receiving:
    cdef public Delivery delivery
    cdef Receiver _receiver
    cdef Receive _receive
    cdef bint _has_begun
    cdef object _rest

    cdef _step(self, error)

@cython.locals(made=Receiving)
cpdef Receiving new_receiving(Receiver receiver, Receive receive)

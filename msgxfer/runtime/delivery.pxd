cimport cython

from msgxfer.frames cimport build
from msgxfer.protocol.call_tags cimport users_tag
from msgxfer.runtime.driver cimport Driver
from msgxfer.sink cimport Sink

@cython.final
@cython.no_gc
@cython.freelist(2)
cdef class Delivery:
    cdef readonly bytes tag
    cdef readonly long long label
    cdef public object error
    cdef public Sink sink
    cdef Driver _driver
    cdef long long _number
    cdef object _value

    cpdef Delivery build(self, bint allow_pickle, bint with_tag)
    cpdef commit(self)
    cpdef put_back(self)

@cython.locals(made=Delivery)
cpdef Delivery new_delivery(Driver driver, bytes tag, long long label, long long number, Sink sink)

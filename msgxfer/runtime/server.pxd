cimport cython

from msgxfer.codec.targets cimport target_on
from msgxfer.protocol.operation cimport Operation
from msgxfer.runtime.answerer cimport Answer, Answerer, failure
from msgxfer.runtime.delivery cimport Delivery
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.receiver cimport Receiver
from msgxfer.system.intrinsics cimport monotonic

cdef double _LATE_SECONDS

cdef class Server:
    cdef readonly Answerer answerer
    cdef readonly set calls
    cdef Driver _driver
    cdef Receiver _receiver
    cdef bint _allow_pickle
    cdef object _function, _device
    cdef bytes _key
    cdef Py_ssize_t _concurrency
    cdef Operation _waiter

    cdef _begin(self, Delivery delivery)
    @cython.locals(answer=Answer)
    cpdef _call(self, Delivery delivery)

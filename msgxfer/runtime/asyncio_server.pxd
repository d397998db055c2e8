cimport cython

from msgxfer.codec.targets cimport host_target, make_target
from msgxfer.protocol.operation cimport Operation
from msgxfer.protocol.outgoing cimport Outgoing
from msgxfer.runtime.answerer cimport Answerer
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.receiver cimport Receiver

cdef double NEVER
cdef object NOT_YET

@cython.final
cdef class Server:
    cdef Driver _driver
    cdef Receiver _receiver
    cdef Answerer _answerer
    cdef Py_ssize_t _concurrency
    cdef object _create_task
    cdef dict _calls
    cdef Operation _waiter

    cdef _call(self, number, function, request)
    cdef _free(self, number)

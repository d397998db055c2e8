from msgxfer.protocol.requests cimport Running
from msgxfer.runtime.server cimport Server
from msgxfer.system.intrinsics cimport monotonic

cdef double SLICE_SECONDS

cdef class _Call(Running):
    cdef public object task, pause
    cdef public bint is_in_function

cdef class AsyncioServer(Server):
    cdef object _loop
    cdef set _tasks

    cdef bint _may_keep_the_loop(self)

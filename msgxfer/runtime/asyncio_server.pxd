cimport cython

from msgxfer.protocol.requests cimport Running
from msgxfer.runtime.server cimport Generating, Server
from msgxfer.system.intrinsics cimport monotonic

cdef double SLICE_SECONDS
cdef long long FIRST_LIMIT

cdef class AsyncioServer(Server):
    cdef object loop
    cdef set tasks

    @cython.locals(call=_Call)
    cpdef start_async(self, number, running, context)
    cdef bint _may_keep_the_loop(self)

cdef class _Call(Running):
    cdef AsyncioServer server
    cdef object task, coroutine, running
    cdef public object pause
    cdef public bint is_in_function

    cpdef wake(self)

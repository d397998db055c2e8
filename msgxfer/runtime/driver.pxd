cimport cython

from msgxfer.payload cimport Sink, Target
from msgxfer.protocol.operation cimport Operation
from msgxfer.protocol.session cimport Session
from msgxfer.runtime.scheduler cimport Scheduler
from msgxfer.runtime.spinning cimport SpinPolicy
from msgxfer.system.intrinsics cimport get_ident, monotonic

@cython.final
cdef class Driver:
    cdef readonly object reactor, stream
    cdef readonly Session session
    cdef readonly SpinPolicy spin
    cdef public bint is_inherited
    cdef public object loss, on_change
    cdef readonly dict end_waiters
    cdef object _wire, _send_timers, __weakref__
    cdef unsigned long _thread
    cdef bint _is_active, _is_due, _has_returning_caller
    cdef Scheduler _scheduler
    cdef double _deadline

    cpdef check_caller(self)
    cpdef check_caller_quickly(self)
    cpdef bint activate(self)
    cpdef Sink take_next(self, bytes key, Target target)
    cpdef bint is_overdue(self)
    cpdef bint is_long_overdue(self)
    cpdef bint work_for(self, Operation operation)
    cdef _work(self, Operation operation, double deadline)
    cdef bint _spin_for_more(self, Operation operation, double now)
    @cython.locals(found=bint)
    cdef bint _spin_until(self, bint writing, double now)
    cdef bint _rest(self)
    cdef bint _arm(self)

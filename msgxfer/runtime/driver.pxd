cimport cython

from msgxfer.payload cimport Sink, Target
from msgxfer.protocol.inbox cimport Receive
from msgxfer.protocol.operation cimport Operation
from msgxfer.protocol.session cimport Session
from msgxfer.runtime.ring_poller cimport PolledRing, RingPoller
from msgxfer.runtime.scheduler cimport Scheduler
from msgxfer.runtime.spinning cimport SpinPolicy
from msgxfer.system.intrinsics cimport get_ident, monotonic

cdef double NEVER, _LONGEST_SPIN_AT_ONCE

@cython.final
cdef class Driver:
    cdef readonly object reactor, stream, send_timers
    cdef readonly Session session
    cdef readonly SpinPolicy spin
    cdef public bint is_inherited, is_starved
    cdef public Receive parked
    cdef public object loss, on_change
    cdef readonly dict end_waiters
    cdef PolledRing _ring
    cdef RingPoller _poller
    cdef object _wire, _symptoms, _next_turn, __weakref__
    cdef bint _is_armed, _is_active, _is_due, _has_returning_caller
    cdef Scheduler _scheduler
    cdef double _deadline

    cpdef check_caller(self)
    cpdef check_caller_quickly(self)
    cpdef bint activate(self)
    cpdef Sink take_next(self, bytes key, Target target, double deadline)
    cpdef bint begin_doze(self, bint may_sleep)
    cpdef end_doze(self)
    cpdef bint is_overdue(self)
    cpdef bint is_long_overdue(self)
    cpdef bint work_for(self, Operation operation)
    cdef bint _has_prefix(self)
    cdef _work(self, Operation operation, double deadline)
    cdef bint _spin_for_more(self, Operation operation, double now)
    @cython.locals(found=bint, budget=double, end=double)
    cdef bint _spin_until(self, bint writing, double now, double deadline)
    cdef bint _rest(self)
    cdef bint _arm(self)
    cdef _disarm(self)
    cdef _serve(self)
    cpdef pause(self, Operation operation)
    cpdef sleep(self, Operation operation)
    cpdef look_for_close(self)
    cpdef bint park(self, Receive receive)
    cpdef unpark(self)
    cpdef bint has_other_work(self)

cdef bint _is_past(double deadline)

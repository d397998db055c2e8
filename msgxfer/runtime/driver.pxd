cimport cython

from msgxfer.protocol.inbox cimport Receive
from msgxfer.protocol.operation cimport Operation
from msgxfer.protocol.session cimport Session
from msgxfer.runtime.ring_poller cimport PolledRing, RingPoller
from msgxfer.runtime.scheduler cimport Scheduler
from msgxfer.runtime.spinning cimport SpinPolicy
from msgxfer.sink cimport Sink, Target
from msgxfer.system.intrinsics cimport get_ident, monotonic

cdef double NEVER, _LONGEST_SPIN_AT_ONCE
cdef int WAITING, BUSY, STARVED, CALL_BEGAN, WIRE_EMPTY, CALL_YIELDED, TURN_BEGAN, WORK_LEFT
cdef bytes NEXT_STATE

@cython.final
cdef class Driver:
    cdef readonly object reactor, stream
    cdef readonly Session session
    cdef readonly SpinPolicy spin
    cdef public bint is_inherited
    cdef public Receive unposted
    cdef public object loss, on_change
    cdef readonly dict end_waiters
    cdef int _state
    cdef bint _is_turn_due
    cdef double _share_ends
    cdef PolledRing _ring
    cdef RingPoller _poller
    cdef Scheduler _scheduler
    cdef object _wire, _sleep, _send_timers, _symptoms, _next_turn, _hold_signals, __weakref__

    cpdef check_caller(self)
    @cython.locals(is_first=bint)
    cpdef bint activate(self)
    cpdef bint is_overdue(self)
    cpdef bint is_long_overdue(self)
    cpdef bint has_other_work(self)
    cpdef Sink take_next(self, bytes key, Target target, double deadline)
    cpdef bint work_for(self, Operation operation)
    cpdef look_for_close(self)
    cpdef flush(self)
    cpdef flush_controls(self)
    cpdef bint leave_unposted(self, Receive receive)
    cpdef pause(self, Operation operation)
    cpdef sleep(self, Operation operation)
    cpdef expect_reply(self)
    cpdef schedule(self)
    cdef _note(self, int event)
    cdef _ask_for_turn(self)
    cdef _post_unposted(self)
    cdef bint _has_more_for_one(self)
    cdef bint _has_prefix(self)
    @cython.locals(moved=bint)
    cdef bint _repeat(self, bint writes, bint reads, double seconds)
    cdef _work(self, Operation operation, double deadline)
    cdef bint _spin_for_more(self, Operation operation, double now)
    @cython.locals(found=bint, budget=double, end=double)
    cdef bint _spin_until(self, bint writing, double now, double deadline)
    cdef _serve(self)
    cdef bint _arm(self)
    cdef bint _see_to_closing(self)
    @cython.locals(ring=PolledRing)
    cdef _disarm(self)

cdef bint _is_past(double deadline)

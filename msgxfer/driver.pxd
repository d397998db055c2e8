cimport cython

from msgxfer.frames cimport encode
from msgxfer.intrinsics cimport get_ident, monotonic
from msgxfer.pacing cimport Pacer, SpinPolicy
from msgxfer.payload cimport Landing, Target
from msgxfer.protocol.operation cimport Operation
from msgxfer.protocol.session cimport Session
from msgxfer.tags cimport encode_tag

cdef object _running_loop

@cython.final
cdef class Driver:
    cdef readonly object loop, stream
    cdef readonly Session session
    cdef public bint is_inherited
    cdef public object loss, on_change
    cdef readonly list end_waiters
    cdef object _wire, _send_timers, __weakref__
    cdef unsigned long _thread
    cdef long long _peer_max_message_size
    cdef bint _may_send_pickle, _is_active, _is_due, _has_returning_caller
    cdef Pacer _pacer
    cdef SpinPolicy _spin
    cdef double _deadline

    cpdef check_caller(self)
    cpdef bint activate(self)
    @cython.locals(key=bytes, header=bytes, nbytes=cython.longlong)
    cpdef start_send(self, obj, tag, bint may_move)
    @cython.locals(now=double)
    cpdef Landing take_next(self, bytes key, Target target)
    cdef _check_caller_quickly(self)
    cpdef bint is_overdue(self)
    cpdef bint work_for(self, Operation operation)
    @cython.locals(moved=bint, now=double)
    cdef _work(self, Operation operation, double deadline)
    cdef bint _spin_for_more(self, Operation operation, double now)
    @cython.locals(found=bint)
    cdef bint _spin_until(self, bint writing, double now)
    cdef bint _rest(self)

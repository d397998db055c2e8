cimport cython

from msgxfer.system cimport signals
from msgxfer.system.intrinsics cimport check_signals, get_ident, monotonic
from msgxfer.system.lock cimport Lock

cdef double NEVER, _LONGEST_POLL_SECONDS, PATIENCE_SECONDS, _MOST_PATIENCE
cdef dict _ALL_REACTORS
cdef int _READABLE, _WRITABLE

@cython.final
cdef class Sleeper:
    cdef ThreadReactor _reactor
    cdef readonly bint is_woken
    cdef readonly unsigned long thread
    cdef object interruption, minder
    cdef bint is_out_of_patience
    cdef double began

@cython.final
cdef class ThreadReactor:
    cdef readonly object backlog, woken, cancellation
    cdef readonly dict observers
    cdef readonly list sleepers
    cdef readonly unsigned long long events_seen
    cdef readonly int nested_calls
    cdef public bint always_holds_signals
    cdef public object minder
    cdef readonly unsigned long last_thread
    cdef object is_sending, _last_words
    cdef double _quiet_since
    cdef bint _is_summoned
    cdef Lock _lock
    cdef list _contenders, _polled_wakers
    cdef object _waker, _spare_poller, __weakref__
    cdef unsigned long _leader
    cdef dict _followers, _readers, _writers, _alarms
    cdef long long _watch_changes

    cpdef release_descriptors(self)
    cpdef hold_signals(self)
    cpdef enter(self)
    cpdef leave(self)
    cpdef run(self, call)
    cpdef interrupt(self, Sleeper sleeper, error)
    cpdef run_ready(self)
    cpdef look(self)
    cpdef take_turn(self)
    cdef _wait(self, Sleeper sleeper)
    cdef _follow(self, Sleeper sleeper)
    @cython.locals(changes=cython.longlong, outer_leader=cython.ulong, events=list, due=double)
    cdef _lead(self, Sleeper sleeper)
    @cython.locals(now=double)
    cdef double _plan_minding(self, Sleeper sleeper, waker) except? -1
    cdef list _poll_for(self, minder, poller)
    cdef _stop_minding(self, Sleeper sleeper)
    cdef _dismiss_minder(self)
    cdef _take_poller(self)
    @cython.locals(happened=int)
    cdef _dispatch(self, poller, long long changes, list events)
    cdef double _next_alarm(self)
    @cython.locals(sleeper=Sleeper)
    cdef bint _is_nested(self)
    cdef _acquire(self)
    cdef _relock(self, bint holds_signals)
    cdef _unlocked(self, block, argument)
    cdef _hand_over(self)
    cpdef _wake(self, Sleeper sleeper)
    cdef _wake_pollers(self)
    cdef _tell_observers(self)

cpdef double milliseconds_until(double deadline)
cdef _ring(waker)

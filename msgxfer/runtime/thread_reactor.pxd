cimport cython

from msgxfer.system.interrupts cimport Interrupts
from msgxfer.system.intrinsics cimport check_signals, get_ident, monotonic
from msgxfer.system.lock cimport ReentrantLock

cdef double NEVER, _LONGEST_POLL_SECONDS
cdef int _READABLE, _WRITABLE

@cython.final
cdef class Sleeper:
    cdef bint is_woken

@cython.final
cdef class ThreadReactor:
    cdef readonly object backlog
    cdef readonly dict observers, alarms
    cdef ReentrantLock _mutex
    cdef object _waker, _spare_poller
    cdef bint _is_working, _is_shared
    cdef int _nested_calls, _contenders, _waiters
    cdef unsigned long _polling_thread
    cdef dict _followers, _readers, _writers
    cdef long long _watch_changes

    cpdef enter(self)
    cpdef leave(self)
    cpdef leave_undisturbed(self)
    cpdef run(self, call)
    cpdef run_ready(self)
    cpdef look(self)
    cpdef bint is_alone(self)
    cpdef doze(self, double deadline)
    cpdef release_descriptors(self)
    cpdef admit_signals(self, work=*)
    cdef _step_through(self, steps, Interrupts interrupts)
    cdef _wait(self, Sleeper sleeper, Interrupts interrupts)
    cdef _turn(self, Interrupts interrupts)
    cdef _follow(self, Sleeper sleeper, Interrupts interrupts)
    @cython.locals(changes=cython.longlong, outer_thread=cython.ulong, events=list)
    cdef _poll(self, double deadline, Interrupts interrupts)
    cdef _take_poller(self)
    @cython.locals(happened=int)
    cdef _dispatch(self, poller, long long changes, list events)
    cdef double _next_alarm(self)
    cdef _lock(self)
    @cython.locals(nested_calls=int)
    cdef _unlocked(self, block, argument, Interrupts interrupts)
    cdef _hand_over(self)
    cpdef _wake(self, Sleeper sleeper)
    cdef _stir(self)
    cdef _tell_observers(self)

cpdef double milliseconds_until(double deadline)

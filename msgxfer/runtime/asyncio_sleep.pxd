cimport cython

from msgxfer.system.intrinsics cimport run_in

@cython.final
cdef class Wakeups:
    cdef readonly object loop, woken
    cdef object get_loop, _append, _take_first, _callback, _success
    cdef bint _is_renewed

    @cython.locals(sleep=Sleep)
    cpdef Sleep new_sleep(self)
    cdef add(self, Sleep sleep)
    cdef renew(self)
    cdef _schedule(self)

@cython.final
@cython.freelist(64)
cdef class Sleep:
    cdef public bint _asyncio_future_blocking
    cdef Wakeups _wakeups
    cdef bint _is_done
    cdef object _outcome, _resume_task, _context

cdef _resume_task_of(Sleep sleep)

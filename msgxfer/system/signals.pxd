cimport cython

from msgxfer.system.intrinsics cimport check_signals, get_ident, swap_handler

cdef unsigned long _main_thread
cdef int _locks_held
cdef bint _is_intercepting
cdef unsigned long _lapses
cdef dict _installed, _put_off
cdef list _NUMBERS
cdef object _get_handler

@cython.final
cdef class _Interceptor:
    cdef readonly object handler

@cython.final
cdef class Guard:
    cdef object _lock

cpdef bint are_exposed()
@cython.locals(lapses=cython.ulong)
cpdef intercept()
cpdef note_locked()
cpdef note_unlocked(bint is_done)
cdef _lapse()
cdef _replace(int number, old, replacement)
cdef _run_put_off()
cdef _restore()

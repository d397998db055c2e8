from msgxfer.system.intrinsics cimport get_ident, swap_handler

cdef unsigned long _main_thread
cdef int _locks_held
cdef bint _is_intercepting
cdef dict _handlers, _put_off
cdef list _NUMBERS
cdef object _get_handler, _INTERCEPTOR

cpdef bint are_exposed()
cpdef intercept()
cpdef note_locked()
cpdef note_unlocked(bint is_done)
cdef _run_put_off()
cdef _restore()

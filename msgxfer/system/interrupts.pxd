cimport cython

from msgxfer.system.intrinsics cimport swap_handler

cdef list _SIGNALS

@cython.final
cdef class Interrupts:
    cdef dict _handlers, _pending
    cdef object _early_error
    cdef bint _is_holding

    cpdef admit(self)
    cpdef hold(self)

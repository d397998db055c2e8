cimport cython

@cython.final
cdef class Interrupts:
    cdef object _handler, _early_error
    cdef bint _is_holding, _is_pending

    cpdef admit(self)
    cpdef hold(self)

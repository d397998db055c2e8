cimport cython

from msgxfer.arrays.memory cimport memory_at, owner_of

@cython.no_gc
cdef class _Loan:
    cdef object _memory
    cdef list _free

cpdef bint is_pinned(buffer)

@cython.final
cdef class Pool:
    cdef list _free
    cdef int _count
    cdef object _lock

    @cython.locals(loan=_Loan)
    cpdef take(self, Py_ssize_t nbytes, device)
    cdef _find(self, device)

cimport cython

@cython.final
cdef class Waker:
    cdef readonly object descriptor
    cdef object _bell, _button

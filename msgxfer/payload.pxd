cimport cython

cdef class Target:
    cdef readonly object out, device
    cdef readonly bint is_on_host, is_plain, is_open

@cython.no_gc
@cython.freelist(4)
cdef class Sink:
    cpdef window(self)
    cpdef advance(self, Py_ssize_t count)
    cpdef bint settled(self)
    cpdef bint serves(self, Target target)
    cpdef build(self, bint allow_pickle)
    cpdef close(self)

@cython.no_gc
cdef class Plan:
    cdef readonly long long nbytes
    cdef readonly object foreign_device
    cpdef bint fits_host(self, Target target)
    cpdef bint fits_plainly(self, Target target)
    cpdef Sink new_sink(self, Target target)
    cpdef Sink full_sink(self, bytes data, Py_ssize_t start)
    cpdef from_bytes(self, bytes data, Py_ssize_t start, bint allow_pickle)
    cpdef Sink place_at_once(self, Sink filled, Target target, double seconds)
    cpdef assemble(self, list memories, bint allow_pickle)

@cython.final
cdef class PartQueue:
    cdef list _last_first
    cpdef first(self)
    cpdef skip(self, Py_ssize_t count)
    cpdef close(self)

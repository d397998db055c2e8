cimport cython

from msgxfer.payload cimport PartQueue
from msgxfer.system.intrinsics cimport monotonic

cdef Py_ssize_t _STEP_BYTES
cdef bint _IS_COMPILED

cdef class Target:
    cdef readonly object out, device
    cdef readonly bint is_on_host, is_simple
    cdef public bint may_fill_early, is_torn
    cpdef check_unmoved(self)
    cpdef end_writing(self)

@cython.no_gc
cdef class Region:
    cdef readonly int kind
    cdef public long long nbytes, filled
    cdef readonly bint is_in_out
    cpdef get_buffer(self)
    cpdef advance(self, Py_ssize_t count)
    cpdef list contents(self)
    cpdef value_of(self, frame, Py_ssize_t start)

cdef class Staging:
    cpdef bint settled(self)
    cpdef bint has_failed(self)
    cpdef stop(self)

cdef class Sink

@cython.no_gc
cdef class Plan:
    cdef readonly bytes header
    cdef readonly long long nbytes
    cdef readonly object foreign_device
    cpdef bint fits_host(self, Target target)
    cpdef bint fills_as_it_is(self, Target target)
    cpdef Sink new_sink(self, Target target)
    cpdef Sink full_sink(self, bytes data, Py_ssize_t start, Target target)
    cpdef build(self, Sink sink, bint allow_pickle)

cdef class Codec:
    cpdef Plan read_plan(self, bytes header)
    cpdef Plan plan_in(self, bytes data, Py_ssize_t start, Py_ssize_t stop)
    cpdef bint is_single(self, bytes header)

cdef class Copy

@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Sink:
    cdef readonly Plan plan
    cdef public Target target
    cdef readonly list regions
    cdef public bytes data
    cdef public Py_ssize_t start
    cdef public Staging staging
    cdef public dict values
    cdef public list repeats, grafts
    cdef Py_ssize_t _position, _repeated
    cdef Copy _copy

    cpdef Region next_region(self)
    cpdef get_buffer(self)
    cpdef advance(self, Py_ssize_t count)
    cpdef bint settled(self)
    cpdef bint serves(self, Target target)
    @cython.locals(region=Region)
    cpdef list contents(self)
    cpdef close(self)
    cdef _skip_full(self)
    cdef bint _is_whole(self)

@cython.locals(sink=Sink)
cpdef Sink new_sink(Plan plan, Target target, list regions)

@cython.final
cdef class Copy:
    cdef readonly Sink sink
    cdef PartQueue _parts
    cpdef bint is_done(self)
    @cython.locals(count=Py_ssize_t)
    cpdef bint step(self)
    cpdef bint run(self)
    cpdef close(self)

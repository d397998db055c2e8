cimport cython

@cython.final
cdef class Driver:
    cdef readonly object module, count
    cdef readonly dict devices
    cdef object _get_context, _copy, _query_stream, _query_event, _record, _exchange_mode, _relaxed

    cpdef relax(self)
    cpdef restore(self, mode)
    cdef bint _is_over(self, query, handle, name)

cdef class Device

@cython.no_gc
cdef class Event:
    cdef Device _device
    cdef object _handle

    cpdef bint is_done(self)

@cython.final
cdef class Device:
    cdef readonly Driver driver
    cdef readonly object index
    cdef object _context
    cdef list _spare_events

    cpdef Event mark(self, stream)
    cpdef bint enter(self)
    cpdef leave(self, bint was_pushed)
    cpdef copy(self, destination, source, nbytes, stream)
    @cython.locals(event=Event)
    cpdef Event record(self, stream)

cdef Driver _driver
cdef bint _is_forked
cdef object _NOT_READY

cpdef Driver started()
cpdef Device device(index)

cimport cython

from msgxfer.arrays.memory cimport address_of
from msgxfer.gpu cimport driver, pinned
from msgxfer.gpu.gate cimport Gate
from msgxfer.gpu.layout cimport DeviceArray, Run
from msgxfer.gpu.workers cimport Outcome

@cython.final
cdef class Copier:
    cdef readonly object device
    cdef readonly set queued
    cdef driver.Device _gpu
    cdef bint _outward
    cdef object _stream, _allocation_stream, _scratch

    cpdef prepare(self, Run run)
    @cython.locals(array=DeviceArray, address=size_t, left=Py_ssize_t, count=Py_ssize_t)
    cpdef driver.Event queue(self, Run run, start, buffer)
    @cython.locals(copy=Copy)
    cdef forget_finished(self)
    cdef _copy_flat(self, array, buffer, nbytes)

cdef class Copy(Outcome):
    cdef readonly Run run
    cdef readonly object start, buffer
    cdef Copier _copier
    cdef Gate _gate
    cdef driver.Event _event
    cdef object _queueing_error, _running
    cdef bint _is_queued
    cdef readonly bint has_begun

    cdef _begin(self, Copier copier, Gate gate, Run run, start, buffer)
    cdef _advance(self)
    cdef _hand_over(self)

cdef object _NO_WORKER
cdef Py_ssize_t _SHORT_RUN_BYTES, _SHORT_RUN_ARRAYS

cpdef Copier copier(device, bint outward)
cpdef bint is_short(Run run)
cdef bint _is_quick(Run run, start, buffer)
cdef _address_of(buffer)
@cython.locals(copy=Copy)
cpdef Copy start_copy(Copier copier, Gate gate, Run run, start, buffer)
cpdef stop_all(copies)

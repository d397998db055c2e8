cimport cython

from msgxfer.gpu cimport copies
from msgxfer.gpu.gate cimport Gate
from msgxfer.gpu.layout cimport Run, runs_of

@cython.final
cdef class DeviceSource:
    cdef Run _run
    cdef Gate _gate
    cdef list _copies
    cdef Py_ssize_t _started
    cdef readonly Py_ssize_t nbytes

    cdef bint _is_open(self)
    @cython.locals(run=Run, copier=copies.Copier)
    cdef _start_copy(self, Py_ssize_t nbytes, bint on_host)
    @cython.locals(copy=copies.Copy)
    cdef _take_finished(self)

@cython.locals(run=Run)
cpdef list sources_for(arrays, Gate gate)

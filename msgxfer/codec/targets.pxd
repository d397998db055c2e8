cimport cython

from msgxfer.arrays cimport base
from msgxfer.arrays.base cimport Exported
from msgxfer.arrays.memory cimport is_contiguous, is_fillable
from msgxfer.codec cimport libraries
from msgxfer.gpu cimport cuda
from msgxfer.payload cimport Target

cdef class Destination(Target):
    cdef readonly Exported memory
    cdef readonly object gate
    cdef readonly cuda.Current current
    cdef readonly dict leaves
    cdef readonly Destination rest
    cdef object _hold
    cpdef begin_writing(self)
    cpdef end_writing(self)
    cpdef note_write(self)

cdef Destination _ANYWHERE, _HOST, _OPEN
cdef object _UNKNOWN

@cython.locals(made=Destination)
cdef Destination _destination(out, Exported memory, gate, device, current)
cpdef Destination make_target(out, device)
cpdef Destination host_target(device)
@cython.locals(memory=Exported)
cpdef Destination target_in(out)
cdef Exported _export(out)

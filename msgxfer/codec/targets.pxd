cimport cython

from msgxfer.arrays cimport base
from msgxfer.arrays.base cimport Exported
from msgxfer.arrays.memory cimport is_contiguous, is_fillable
from msgxfer.codec cimport libraries
from msgxfer.gpu cimport cuda
from msgxfer.sink cimport Target

cdef class Destination(Target):
    cdef readonly Exported memory
    cdef readonly dict leaves, state_dicts
    cdef readonly object gate
    cdef readonly cuda.Current current
    cdef list _holds
    cpdef check_unmoved(self)
    cpdef end_writing(self)

cdef Destination _HOST, _NO_GPU_IN_USE, _UNASKED
cdef object _UNKNOWN
cdef dict _MODULES
cdef frozenset WEAK_PROXIES

@cython.locals(made=Destination)
cdef Destination _destination(out, Exported memory, device, current)
cpdef Destination target_on(device)
cpdef Target with_current_gpu(Target target)
@cython.locals(memory=Exported, made=Destination)
cpdef Destination target_in(out)
cdef _current_gpu()
@cython.locals(made=Destination)
cdef Destination _in_container(out)
cdef Exported _export(out)

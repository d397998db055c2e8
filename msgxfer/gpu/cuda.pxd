cimport cython

from msgxfer.gpu cimport driver

@cython.final
cdef class Api:
    cdef readonly object module, ndarray, alloc, null_stream, get_current_stream
    cdef readonly object getDevice, ctxGetCurrent, CUDADriverError

@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Place:
    cdef readonly object device, stream, allocate

@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Current:
    cdef readonly Place cupy, torch

cdef Api _api
cdef Place _UNTOUCHED
cdef object _without_driver, _imported
cdef dict _modules

cpdef cupy()
cpdef Api api()
cdef Api _api_of(module)
cpdef require(device, index)
@cython.locals(place=Place)
cdef Place _place(device, stream)
@cython.locals(made=Current)
cdef Current _current(Place for_cupy, Place for_torch)
@cython.locals(for_cupy=Place)
cpdef Current current(device=*)
cdef Place _cupy_place(device)
cdef Place _torch_place(device)

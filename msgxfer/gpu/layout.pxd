cimport cython

from msgxfer.arrays.memory cimport numeric_code

@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class DeviceArray:
    cdef readonly object address, dtype, device, stream, nbytes
    cdef public object owner
    cdef readonly tuple shape, strides
    cdef readonly bint _is_packed, is_tensor
    cpdef bint is_flat(self)

cpdef DeviceArray flat_array(address, nbytes, device, owner, stream=*, bint is_tensor=*)

@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Run:
    cdef readonly list arrays
    cdef readonly object device
    cdef readonly long long nbytes
    cdef readonly bint is_flat, is_tensor
    cdef list _starts

    cdef _begin(self, DeviceArray first)
    cdef add(self, DeviceArray array)
    cpdef tuple overlapping(self, start, stop)

@cython.locals(run=Run)
cpdef Run run_of(DeviceArray array)
@cython.locals(array=DeviceArray, run=Run)
cpdef list runs_of(list arrays)

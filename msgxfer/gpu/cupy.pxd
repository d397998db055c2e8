from msgxfer.arrays.base cimport Exported, exported
from msgxfer.arrays.memory cimport numeric_code
from msgxfer.gpu cimport cuda
from msgxfer.gpu.layout cimport DeviceArray, flat_array
from msgxfer.header cimport Frame

cdef dict _modules, NUMERIC_NAMES
cdef object _plain_class

cpdef bint is_cupy_array(obj)
cpdef Exported export(obj, bint writable)
cpdef tuple empty(Frame frame, dtype, cuda.Place place)
cdef _empty_here(cuda.Api api, Frame frame, dtype, allocate)
cdef DeviceArray _describe(obj, bint writable)
cdef DeviceArray _from_cupy(array, stream, owner)

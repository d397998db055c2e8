cimport cython

from msgxfer.arrays.base cimport is_flat
from msgxfer.arrays.memory cimport array_in, empty
from msgxfer.codec.libraries cimport library_of
from msgxfer.codec.regions cimport empty_region
from msgxfer.codec.targets cimport Destination
from msgxfer.gpu cimport cuda, cupy, driver
from msgxfer.gpu.gate cimport Gate
from msgxfer.gpu.layout cimport DeviceArray, run_of, runs_of
from msgxfer.gpu.regions cimport DeviceRegion, Uploads
from msgxfer.header cimport Form, Frame, check_size
from msgxfer.sink cimport Plan, Region, Sink, new_sink
from msgxfer.system.buffers cimport take_block

cdef long long ALIGNED_FROM, MAX_NUMPY_DIMENSIONS, LARGE_FRAME, COPY_BUDGET, _BLOCK_BYTES
cdef int ADOPTED, IN_OUT, STAGED

@cython.final
@cython.no_gc
cdef class Placement:
    cdef Plan _plan
    cdef list _frames
    cdef Destination _target
    cdef readonly dict values
    cdef dict _regions, _on_gpu, _repeats, _new_on_gpu
    cdef Gate _new_gate
    cdef Uploads _uploads

    cpdef use_out(self, index, array)
    @cython.locals(frame=Frame, form=Form, index=Py_ssize_t)
    cpdef allocate_on_gpu(self)
    @cython.locals(frame=Frame, index=Py_ssize_t, end=Py_ssize_t, large_from=Py_ssize_t)
    cpdef Sink finish(self)
    @cython.locals(frame=Frame)
    cdef Py_ssize_t _large_from(self)
    @cython.locals(frame=Frame, nbytes=Py_ssize_t, has_special=bint)
    cdef Py_ssize_t _add_block(self, Py_ssize_t index, Py_ssize_t large_from, list regions)
    cdef bint _is_special(self, index)
    @cython.locals(first=DeviceArray, array=DeviceArray, is_new=bint)
    cdef Py_ssize_t _add_gpu_region(self, index, list regions)
    cdef Region _region_in(self, array)
    cdef Region _gpu_region(self, run, bint is_in_out)

cpdef Region block_of(Py_ssize_t nbytes)
@cython.locals(form=Form)
cpdef Sink sink_for_numbers(Plan plan, Frame frame)
cdef tuple _allocate_on_gpu(Frame frame, Destination target, bint is_first)

cimport cython

from msgxfer.codec cimport libraries
from msgxfer.codec.targets cimport Destination
from msgxfer.gpu cimport at_once, cuda, cupy
from msgxfer.gpu.gate cimport Gate
from msgxfer.gpu.layout cimport runs_of
from msgxfer.gpu.sink cimport DeviceSink
from msgxfer.header cimport Form, Frame, check_size

@cython.final
@cython.no_gc
cdef class Placement:
    cdef Destination _target
    cdef readonly dict values
    cdef dict _arrays
    cdef Py_ssize_t _frame_count

    cpdef bint upload_at_once(self, list frames, bytes payload, double seconds)
    @cython.locals(form=Form)
    cdef _place(self, index, Frame frame)
    cdef bint _moves(self, Form form)
    cdef _check_device(self, str device)
    cdef tuple _allocate(self, Frame frame, dtype)

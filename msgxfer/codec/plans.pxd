cimport cython

from msgxfer.arrays.base cimport Exported
from msgxfer.arrays.memory cimport fill, shape_of, size_of
from msgxfer.codec.decoder cimport decode
from msgxfer.codec.libraries cimport library_of
from msgxfer.codec.placement cimport Placement, block_of, sink_for_numbers
from msgxfer.codec.regions cimport empty_region, full_region
from msgxfer.codec.targets cimport Destination
from msgxfer.header cimport Form, Frame, Reader, Tree, is_single
from msgxfer.sink cimport Codec, Plan, Region, Sink, Target, new_sink
from msgxfer.system.intrinsics cimport has_at

cdef long long LARGE_FRAME, _SHORT_HEADER
cdef int IN_OUT, STAGED
cdef list _NO_REGIONS

@cython.no_gc
cdef class MessagePlan(Plan):
    cdef Frame _single
    cdef Tree _tree

    cpdef list frames(self, bint with_shapes)
    @cython.locals(into=Destination, memory=Exported, form=Form)
    cpdef bint fills_as_it_is(self, Target target)
    @cython.locals(into=Destination)
    cpdef Sink new_sink(self, Target target)
    @cython.locals(into=Destination, sink=Sink)
    cpdef Sink full_sink(self, bytes data, Py_ssize_t start, Target target)
    cdef Sink _host_sink(self)
    @cython.locals(placement=Placement)
    cdef Sink _gpu_sink(self, Destination target)
    cpdef build(self, Sink sink, bint allow_pickle)

cdef class PlanReader(Codec):
    cdef Reader _headers
    cdef MessagePlan _last

    @cython.locals(plan=MessagePlan)
    cpdef Plan read_plan(self, bytes header)
    @cython.locals(plan=MessagePlan)
    cpdef Plan plan_in(self, bytes data, Py_ssize_t start, Py_ssize_t stop)
    cpdef bint is_single(self, bytes header)

@cython.locals(
    frame=Frame, region=Region, index=Py_ssize_t, position=Py_ssize_t,
    start=cython.longlong, end=cython.longlong
)
cdef list _values_of(list frames, Sink sink)
@cython.locals(region=Region)
cdef _only_value(Frame frame, Sink sink)
cdef _copy_of(Frame frame, data, Py_ssize_t start)

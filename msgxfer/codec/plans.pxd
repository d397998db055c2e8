cimport cython

from msgxfer.arrays.base cimport Exported, Library, is_flat
from msgxfer.arrays.memory cimport array_in, empty, is_fillable, shape_of, size_of
from msgxfer.codec.decoder cimport decode
from msgxfer.codec.sinks cimport (
    BytesSink, SharedFrame, bytes_sink, flat_contents, flat_sink, placed_sink
)
from msgxfer.codec.libraries cimport library_of
from msgxfer.codec.placement cimport Placement
from msgxfer.codec.targets cimport Destination, make_target
from msgxfer.header cimport Form, Frame, Tree, is_single, read_single, read_tree
from msgxfer.payload cimport Plan, Sink, Target
from msgxfer.system.buffers cimport take_block

cdef long long ALIGNED_FROM, MAX_NUMPY_DIMENSIONS, LARGE_FRAME, COPY_BUDGET, MOST_AT_ONCE, _SHORT_HEADER

@cython.no_gc
cdef class BasePlan(Plan):
    cdef bytes header
    cdef long long _large_from

    cpdef Sink new_sink(self, Target target)
    cpdef Sink full_sink(self, bytes data, Py_ssize_t start)
    cpdef from_bytes(self, bytes data, Py_ssize_t start, bint allow_pickle)
    @cython.locals(frame=Frame, data=bytes)
    cpdef Sink place_at_once(self, Sink filled, Target target, double seconds)
    @cython.locals(values=list, frame=Frame, index=Py_ssize_t, start=Py_ssize_t)
    cpdef from_placed(self, bytes data, dict placed, bint allow_pickle)
    cpdef assemble(self, list memories, bint allow_pickle)
    @cython.locals(whole=BytesSink)
    cdef Sink _copy_to_out(self, filled, Destination target)
    @cython.locals(frame=Frame, run=cython.longlong, is_small=bint)
    cdef list _allocate(self, list frames, dict shared)
    @cython.locals(frame=Frame, library=Library, start=Py_ssize_t, end=Py_ssize_t)
    cdef list _take_values(self, list memories)
    cdef _read(self, bytes header)
    cdef list _frames(self, bint with_shapes)
    cdef Sink _host_sink(self)
    cdef Sink _sink_in(self, Destination target)
    cdef _join(self, list values, bint allow_pickle)
    cdef _copy_from(self, bytes data, Py_ssize_t start, bint allow_pickle)

cdef BasePlan _last_plan

@cython.locals(plan=BasePlan)
cpdef BasePlan read_plan(bytes header)
cdef _allocate_run(Py_ssize_t nbytes)

@cython.no_gc
cdef class SinglePlan(BasePlan):
    cdef Frame _frame

    @cython.locals(into=Destination, memory=Exported, form=Form)
    cpdef bint fits_plainly(self, Target target)
    cdef _read(self, bytes header)
    cdef list _frames(self, bint with_shapes)
    @cython.locals(frame=Frame, form=Form)
    cdef Sink _host_sink(self)
    cdef Sink _sink_in(self, Destination target)
    cdef _join(self, list values, bint allow_pickle)
    cdef _copy_from(self, bytes data, Py_ssize_t start, bint allow_pickle)
    @cython.locals(frame=Frame, form=Form)
    cpdef _fitted(self, Exported memory)
    cdef _adopt(self, Frame frame)

@cython.no_gc
cdef class TreePlan(BasePlan):
    cdef Tree _tree

    cdef _read(self, bytes header)
    cdef list _frames(self, bint with_shapes)
    cdef Sink _host_sink(self)
    cdef Sink _sink_in(self, Destination target)
    cdef _join(self, list values, bint allow_pickle)
    @cython.locals(values=list, frame=Frame, index=Py_ssize_t)
    cdef _copy_from(self, bytes data, Py_ssize_t start, bint allow_pickle)

@cython.locals(plan=SinglePlan)
cdef Plan _plan_of(Frame frame)

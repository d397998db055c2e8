cimport cython

from msgxfer.arrays.memory cimport scalar_from
from msgxfer.header cimport Tree
from msgxfer.system.packing cimport Hooks, unpack

cdef dict _MARKERS, _JOIN, BY_NAME
cdef frozenset KEPT, _COPIES_ITS_FIELDS, _HOLDS_OBJECTS
cdef object _TUPLE, _SCALAR, _PICKLE, Marker
cdef int FRAME_REFERENCE, VALUE_REFERENCE, MAX_DEPTH

@cython.no_gc
cdef class _Decoder(Hooks):
    cdef list _frames, _kept, _heights, open_markers
    cdef dict _copied
    cdef bint _allow_pickle, has_markers

    cdef _prepare_for_markers(self)
    @cython.locals(height=Py_ssize_t)
    cpdef extension(self, int code, Py_ssize_t index)
    @cython.locals(height=Py_ssize_t)
    cpdef marked(self, marker, tuple items)
    cdef _copy_only_once(self, fields)

@cython.locals(decoder=_Decoder)
cpdef decode(Tree tree, list frames, bint allow_pickle)

cimport cython

from msgxfer cimport header
from msgxfer.arrays cimport base, torch
from msgxfer.arrays.base cimport Exported, is_flat, order_of
from msgxfer.arrays.memory cimport (
    address_of, append_to, dtype_of,
    flat_view, is_contiguous, numeric_code, scalar_bytes, shape_of, size_of
)
from msgxfer.codec cimport libraries, registry
from msgxfer.header cimport Form, form_of
from msgxfer.system.intrinsics cimport identity
from msgxfer.system.packing cimport Packer

cdef Py_ssize_t _LONG_BLOB, _SURVEY_AFTER, MAX_DEPTH, FRAME_REFERENCE
cdef Py_ssize_t _ANY_LENGTH, MAX_KEPT
cdef long long MAX_PAYLOAD_BYTES
cdef list _NUMERIC_FORMS
cdef dict _SCALAR_NAMES, BY_TYPE, SPLIT
cdef object _TUPLE, _SCALAR, _REGISTERED, ndarray, OrderedDict

@cython.final
cdef class Encoder:
    cdef object _message, _first_place
    cdef long long _nbytes
    cdef bint _allow_pickle, _is_single
    cdef Py_ssize_t _copy_below, _kept_count, _known_by_id, _first_index, _until_survey
    cdef header.Writer _header
    cdef Packer _packer, _copies
    cdef list _contents, _alive, _ancestors, _values, _shapes
    cdef dict _references, _places

    @cython.locals(packed=bytes)
    cpdef tuple encode(self, message, bint allow_pickle)
    cpdef value(self, value)
    cpdef inner(self, value)
    cpdef literal(self, value)
    cpdef begin(self, marker, Py_ssize_t count)
    cpdef sequence(self, marker, tuple values, step)
    cdef bint _leaf(self, container)
    @cython.locals(ancestors=list, depth=Py_ssize_t)
    cdef _nested(self, value, bint is_inner)
    @cython.locals(is_due=bint)
    cdef _count(self, Py_ssize_t count)
    @cython.locals(left=Py_ssize_t)
    cdef _dict(self, mapping, step)
    cdef _blob(self, blob)
    cdef _array(self, array)
    @cython.locals(flat=tuple)
    cdef _tensor(self, tensor)
    @cython.locals(form=Form)
    cdef _inner_array(self, array)
    @cython.locals(form=Form, nbytes=Py_ssize_t, is_on_host=bint, is_copyable=bint)
    cdef _exported(self, value, Exported exported)
    cdef _frame(self, value, Form form, tuple shape, Py_ssize_t nbytes, content, bint can_copy)
    @cython.locals(index=Py_ssize_t)
    cdef _add_frame(self, value, Form form, tuple shape, Py_ssize_t nbytes, content, bint can_copy)
    @cython.locals(nbytes=Py_ssize_t)
    cdef _flat(self, value, Form form, tuple shape, memory, content)
    @cython.locals(index=Py_ssize_t)
    cdef _know_all_by_id(self)
    @cython.locals(index=Py_ssize_t, first=Py_ssize_t, own=Form)
    cdef bint _refer_to_tied(self, place, Form form, tuple shape)
    cdef _add_content(self, content, bint is_copied)
    cdef _end_copies(self)
    cdef bint _refer(self, value)
    cdef _keep(self, value)
    cdef _other(self, value)
    cdef _registered(self, registration, value)

cdef _place_of(array)
cdef _check_no_base_is_registered(kind)
cdef bint _has_native_keys(mapping)
cdef _expanded_size(value, dict sizes, int depth)

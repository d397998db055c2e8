cimport cython
from libc.stdint cimport uint64_t

from msgxfer.system.intrinsics cimport has_at
from msgxfer.system.packing cimport Packer, end_of, little_endian_at, unpack_literal

cdef dict _written_forms, _single_forms, _tree_forms
cdef bytes _SINGLE_PREFIX, _TREE_PREFIX, _BARE_PREFIX
cdef int _PREFIX_BYTES, _NUMBER_BYTES, _SIZE_BYTES, _BIN8, _BIN32, _CACHED_FORM_BYTES
cdef int _CACHED_TABLE_BYTES
cdef long long MAX_HEADER_BYTES, MAX_SINGLE_BYTES, MAX_FORMS_BYTES, MAX_FRAMES, MAX_DIMENSIONS
cdef object MAX_PAYLOAD_BYTES

@cython.final
@cython.no_gc
cdef class Form:
    cdef readonly object library, dtype, order, device, numeric
    cdef readonly bint is_fortran, is_on_host
    cdef readonly Py_ssize_t itemsize
    cdef bytes packed
    cdef public object adapter

@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Frame:
    cdef readonly Form form
    cdef readonly tuple shape
    cdef readonly long long nbytes
    cdef Py_ssize_t checked_for

@cython.locals(form=Form, packer=Packer)
cpdef Form form_of(library, dtype, order, device)

@cython.final
cdef class Writer:
    cdef readonly Packer structure
    cdef readonly list forms
    cdef Packer _numbers, _sizes, _shapes, _header
    cdef list _last_forms
    cdef bytes _last_start

    cpdef add_frame(self, Form form, tuple shape, long long nbytes)
    cpdef clear(self)
    @cython.locals(form=Form)
    cpdef bytes single(self, long long nbytes)
    cpdef bytes tree(self)
    cdef _pack_table(self, Packer packer)
    @cython.locals(form=Form, numbers=dict, number=Py_ssize_t, column=Packer)
    cdef _pack_forms(self, Packer packer, Py_ssize_t count)

@cython.locals(frame=Frame)
cdef Frame _frame(Form form, tuple shape, long long nbytes)
@cython.locals(lengths=tuple)
cpdef count_items(shape)
@cython.locals(fits=bint)
cpdef check_size(Frame frame, Py_ssize_t itemsize)
cpdef bint is_single(bytes header)

cdef class Tree

@cython.final
cdef class Reader:
    cdef Form _last_single_form
    cdef list _last_forms, _last_table

    @cython.locals(form=Form, shape_at=Py_ssize_t, size_at=Py_ssize_t)
    cpdef Frame read_single(self, bytes header)
    @cython.locals(tree=Tree)
    cpdef Tree read_tree(self, bytes header)
    @cython.locals(form=Form)
    cdef Form _single_form(self, bytes header)
    @cython.locals(last=tuple)
    cdef tuple _forms_of(self, bytes header)

@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Tree:
    cdef readonly bytes header
    cdef readonly object foreign_device
    cdef Reader _reader
    cdef readonly long long nbytes
    cdef readonly Py_ssize_t frame_count, structure_at
    cdef Py_ssize_t _numbers_at, _sizes_at, _shapes_at

    cdef _read(self, bytes header, Reader reader)
    @cython.locals(forms=tuple, last=tuple, index=Py_ssize_t)
    cpdef list frames(self, bint with_shapes)
    @cython.locals(
        packed=bytes,
        forms=tuple,
        numbers_at=Py_ssize_t,
        count=Py_ssize_t,
        index=Py_ssize_t,
        room=uint64_t,
        size=uint64_t,
        form=Form,
    )
    cdef _read_table(self)
    cdef Py_ssize_t _form_number(self, Py_ssize_t index) except -1
    cdef uint64_t _size(self, Py_ssize_t index) except? 0xDEAD

cdef _check_end(bytes header, Py_ssize_t last_field_at)
@cython.locals(first=int, size=Py_ssize_t)
cdef Py_ssize_t _column_length(bytes header, Py_ssize_t start, Py_ssize_t stop, int width) except -1

cimport cython
from libc.stdint cimport uint64_t

from msgxfer.packing cimport Packer, boundaries, little_endian_at, unpack_literal

cdef dict _written_forms, _single_forms, _tree_forms, _BIN_PREFIX_BYTES
cdef bytes _SINGLE_PREFIX, _TREE_PREFIX, _BARE_PREFIX
cdef int _NUMBER_BYTES, _SIZE_BYTES

@cython.final
cdef class Form:
    cdef readonly object library, dtype, order, device, numeric
    cdef readonly bint is_fortran, is_on_host
    cdef bytes packed

cdef class Frame:
    cdef public Form form
    cdef readonly tuple shape
    cdef readonly long long nbytes

@cython.locals(form=Form, packer=Packer)
cpdef Form form_of(library, dtype, order, device)
cpdef Packer new_packer()
@cython.locals(packer=Packer)
cpdef bytes pack_single(Frame frame)
@cython.locals(packer=Packer)
cpdef bytes pack_tree(list frames, Packer structure)
@cython.locals(frame=Frame, numbers=dict)
cdef _pack_table(Packer packer, list frames)
cpdef count_items(shape)
cpdef check_size(Frame frame, itemsize)
cpdef bint is_single(bytes header)
@cython.locals(form=Form, form_at=Py_ssize_t, shape_at=Py_ssize_t)
cpdef Frame read_single(bytes header)

@cython.final
cdef class Tree:
    cdef readonly bytes header
    cdef readonly object foreign_device
    cdef readonly long long nbytes
    cdef readonly Py_ssize_t frame_count, structure_at
    cdef Py_ssize_t _forms_end, _numbers_at, _sizes_at, _shapes_at

    @cython.locals(forms=tuple, index=Py_ssize_t)
    cpdef list frames(self, bint with_shapes)
    @cython.locals(
        numbers_at=Py_ssize_t,
        sizes_at=Py_ssize_t,
        shapes_at=Py_ssize_t,
        count=Py_ssize_t,
        index=Py_ssize_t,
        room=uint64_t,
        size=uint64_t,
        form=Form,
    )
    cdef _read_table(self)
    cdef Py_ssize_t _form_number(self, Py_ssize_t index) except -1
    cdef uint64_t _size(self, Py_ssize_t index) except? 0xDEAD
    cdef tuple _forms(self)

cdef tuple _find_fields(bytes header, Py_ssize_t count)
cdef _literal(bytes header, Py_ssize_t start, Py_ssize_t stop)
@cython.locals(size=Py_ssize_t)
cdef Py_ssize_t _column_length(bytes header, Py_ssize_t start, Py_ssize_t stop, int width) except -1

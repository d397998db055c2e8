cimport cython

from msgxfer.system.packing cimport Packer

@cython.locals(packer=Packer)
cpdef bytes encode_tag(tag)
@cython.locals(items=tuple)
cdef _pack(Packer packer, tag)
cdef bint _is_integer(tag)

from msgxfer.system.packing cimport Packer

cpdef int numeric_code(dtype) except -2
cpdef bint is_contiguous(array) except -1
cpdef bint is_fillable(obj) except -1
cpdef dtype_of(array)
cpdef tuple shape_of(array)
cpdef Py_ssize_t size_of(memory) except -1
cpdef empty(tuple shape, dtype)
cpdef array_in(memory, Py_ssize_t offset, tuple shape, dtype)
cpdef size_t address_of(memory) except? 0
cpdef memory_at(size_t address, Py_ssize_t nbytes, owner)
cpdef owner_of(memory)
cpdef prefer_huge_pages(memory)
cpdef flat_view(memory)
cpdef append_to(Packer packer, memory)
cpdef fill(destination, source, Py_ssize_t start)
cpdef bytes scalar_bytes(scalar)
cpdef scalar_from(bytes data, dtype)

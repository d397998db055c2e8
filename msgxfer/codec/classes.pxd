cimport cython

@cython.final
cdef class _AttributeAccess:
    cdef dict _slots

    @cython.locals(attributes=dict)
    cpdef dict read(self, obj)
    cpdef write(self, obj, dict attributes)

cdef _check_fields(sent, list own)

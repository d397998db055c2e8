from libc.stdint cimport int64_t

cdef class Counters:
    cdef char *page

    cpdef int64_t load(self, unsigned int index) except? -1
    cpdef int64_t add(self, unsigned int index, int64_t amount) except? -1
    cpdef int64_t claim(self, unsigned int index, int64_t value) except? -1
    cdef int64_t *at(self, unsigned int index) except NULL

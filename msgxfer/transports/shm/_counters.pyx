# cython: language_level=3, auto_pickle=False
"""Atomic counters in the half of the rings' control page that the rings leave free."""

from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport int64_t
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap

cdef extern from *:
    """
    #define counter_load(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
    #define counter_add(p, v) __atomic_fetch_add(p, v, __ATOMIC_SEQ_CST)
    #define counter_claim(p, v) __sync_val_compare_and_swap(p, 0, v)
    """
    int64_t counter_load(int64_t *)
    int64_t counter_add(int64_t *, int64_t)
    int64_t counter_claim(int64_t *, int64_t)

cdef enum:
    PAGE = 4096
    FIRST = 2048
    # No two share a cache line.
    BYTES_APART = 128
    COUNT = 16


cdef class Counters:
    def __cinit__(self, int memory):
        cdef void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0)
        if page == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.page = <char *>page

    def __dealloc__(self):
        if self.page != NULL:
            munmap(self.page, PAGE)

    cpdef int64_t load(self, unsigned int index) except? -1:
        return counter_load(self.at(index))

    cpdef int64_t add(self, unsigned int index, int64_t amount) except? -1:
        """Returns what it was before."""
        return counter_add(self.at(index), amount)

    cpdef int64_t claim(self, unsigned int index, int64_t value) except? -1:
        """Set it if it is 0, and return what it was before."""
        return counter_claim(self.at(index), value)

    cdef int64_t *at(self, unsigned int index) except NULL:
        if index >= COUNT:
            raise IndexError(f"there is no counter {index}")
        return <int64_t *>(self.page + FIRST + index * BYTES_APART)

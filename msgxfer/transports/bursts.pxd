cimport cython

cdef long long _BURST_WRITES, _NEXT_BURST_WRITES, _SMALL_BYTES, _BURST_READS

@cython.final
cdef class Bursts:
    cdef object _socket
    cdef long long _writes, _enough, _reads
    cdef bint _owes_ack, _has_written_in_burst, _is_near

    cpdef wrote(self, long long count)
    cpdef read(self)
    cpdef starved(self)
    cpdef end(self)

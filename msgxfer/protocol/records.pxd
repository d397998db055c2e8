cimport cython

from msgxfer.system.packing cimport Packer

cdef long long _MESSAGE, _MESSAGE_OVERHEAD, _TAG, _BODY, _VALUE

cpdef long long cost_of(long long size)
cpdef bytes message_start(Packer packer, bytes tag, bytes header, long long nbytes)
cpdef check_prefix(
    long long kind, long long fields, long long tag_size, long long body_size,
    long long header_size, long long value
)

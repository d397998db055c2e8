cimport cython

from msgxfer.system.packing cimport Packer

cdef long long _MESSAGE, _MESSAGE_OVERHEAD

cpdef long long cost_of(long long size)
cpdef bytes message_start(Packer packer, bytes tag, bytes header, long long nbytes)

cimport cython

from msgxfer.packing cimport Packer

cdef long long _MESSAGE_OVERHEAD

cpdef long long cost_of(long long size)
@cython.locals(packer=Packer)
cpdef bytes message_start(bytes tag, bytes header, long long nbytes)

from msgxfer.arrays cimport base, torch
from msgxfer.arrays.base cimport Exported, Library
from msgxfer.gpu cimport cupy
from msgxfer.header cimport Form

cdef dict _LIBRARIES
cdef object describe_on_gpu

cpdef Exported export(obj, bint writable)
cpdef Library library_of(Form form)
cdef Exported _export(obj, bint writable)

from msgxfer.arrays cimport base, torch
from msgxfer.arrays.base cimport Exported, Library
from msgxfer.header cimport Form

cdef dict _LIBRARIES

cpdef Exported export(obj, bint writable)
cpdef Library library_of(Form form)

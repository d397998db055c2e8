cimport cython

from msgxfer.gpu cimport copies, pinned
from msgxfer.gpu.gate cimport Gate
from msgxfer.gpu.layout cimport Run, runs_of
from msgxfer.gpu.workers cimport Outcome

@cython.locals(run=Run, pool=pinned.Pool, copy=copies.Copy)
cpdef bytes download(list arrays, Gate gate, double seconds)
cdef bint _succeeds(Outcome outcome, double seconds)

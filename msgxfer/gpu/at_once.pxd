cimport cython

from msgxfer.gpu cimport copies, pinned
from msgxfer.gpu.gate cimport Gate
from msgxfer.gpu.layout cimport Run, runs_of
from msgxfer.gpu.workers cimport Outcome
from msgxfer.system.intrinsics cimport monotonic

cpdef bytes download(list arrays, Gate gate, double seconds)
cpdef bint upload(list arrays, bytes data, Gate gate, double seconds)
@cython.locals(run=Run)
cdef Run _ready_run(list arrays, Gate gate, double seconds)
@cython.locals(pool=pinned.Pool)
cdef _buffer_for(Run run)
@cython.locals(copy=copies.Copy)
cdef bint _copy(Run run, Gate gate, buffer, bint outward, double seconds)
cdef bint _succeeds(Outcome outcome, double seconds)

cimport cython

from msgxfer.codec.targets cimport target_on
from msgxfer.protocol.inbox cimport Inbox, Receive
from msgxfer.protocol.operation cimport Operation
from msgxfer.protocol.requests cimport Requests, Running
from msgxfer.runtime.answerer cimport Answer, Answerer, failure
from msgxfer.runtime.delivery cimport Delivery
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.receiver cimport Receiver
from msgxfer.sink cimport Target
from msgxfer.system.intrinsics cimport monotonic

cdef double _LATE_SECONDS, NEVER
cdef frozenset _NEVER_AWAITED
cdef object GeneratorType, AsyncGeneratorType, STREAM_BIT, copy_context
cdef long long RESULT, _MOST_PAUSED

cdef class Generating(Running):
    cdef readonly object items, context
    cdef bint is_exhausted

cdef class Server:
    cdef readonly Answerer answerer
    cdef readonly set calls
    cdef readonly Driver driver
    cdef readonly Requests requests
    cdef Receiver _receiver
    cdef bint _allow_pickle, _keeps_places
    cdef readonly object resuming
    cdef object _function, _device, _ready
    cdef bytes _key
    cdef Py_ssize_t _concurrency
    cdef set _paused, _generating
    cdef Receive _receive
    cdef Operation _waiter

    cpdef outcome_of(self, number, result, context)
    cpdef start_async(self, number, running, context)
    cpdef bint is_alone(self)
    cpdef act_on(self, number, outcome)
    cpdef bint is_shared(self)
    cdef bint _is_full(self)
    cdef Target _target(self)
    cdef _catch_up(self)
    @cython.locals(inbox=Inbox)
    cdef bint _has_request(self, double deadline)
    cdef _wake(self)
    cdef _wake_resuming(self)
    cdef _begin(self, Delivery delivery)
    cpdef _call(self, Delivery delivery)
    cdef Answer _fixed(self, Answer answer)
    @cython.locals(answerer=Answerer, answer=Answer, end=double, may_go_on=bint)
    cdef _advance(self, Generating call)
    cpdef _next(self, Generating call)

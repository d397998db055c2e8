cimport cython

from msgxfer.sink cimport Copy, Target
from msgxfer.protocol.call_tags cimport is_answer, is_call
from msgxfer.protocol.controls cimport Controls
from msgxfer.protocol.incoming cimport Incoming
from msgxfer.protocol.operation cimport Operation
from msgxfer.protocol.queues cimport Queues
from msgxfer.protocol.window cimport Window

@cython.final
cdef class Receive(Operation):
    cdef readonly long long number
    cdef readonly bytes tag
    cdef readonly Target target
    cdef public Incoming message
    cdef public Copy copy
    cdef public object refusal
    cdef public bint is_posted, committed

@cython.locals(made=Receive)
cpdef Receive new_receive(bytes tag, Target target, double deadline)

@cython.final
cdef class Inbox:
    cdef readonly Window window
    cdef readonly long long messages_received, bytes_received
    cdef public bint peer_blocked, may_pause
    cdef readonly bint ended
    cdef Controls _controls
    cdef long long _count
    cdef Queues _messages, _unclaimed_by_tag, _unpaired, _probes
    cdef object _unclaimed, _pairs
    cdef dict _freed
    cdef list _due
    cdef bint _is_in_order, _is_sweeping
    cdef set _runnable, _pulled
    cdef bytes _pulled_for_any

    cpdef post(self, Receive receive)
    cpdef bint needs_repair(self)
    cpdef bint is_ready(self, Receive receive)
    cpdef take(self, Receive receive)
    @cython.locals(message=Incoming)
    cpdef Incoming take_whole(self, bytes tag, Target target)
    cpdef bint is_first_in_line(self, bytes tag)
    cpdef bint is_holding_any(self)
    cpdef Incoming first_of(self, bytes tag)
    cpdef bint is_reading_paused(self)
    cpdef bint admit(self, bytes tag, long long cost)
    cpdef pass_through(self, long long nbytes, long long cost)
    cpdef arrive(self, Incoming message)
    cpdef complete(self, Incoming message)
    @cython.locals(message=Incoming)
    cdef bint _claim_for(self, Receive receive)
    @cython.locals(tagged=Receive, wild=Receive)
    cdef Receive _earliest_unpaired(self, bytes tag)
    cdef _pair(self, Receive receive, Incoming message)
    cdef _direct(self, Receive receive, Incoming message)
    cdef _unlist(self, Incoming message)
    cdef bint _can_take(self, Receive receive, Incoming message)
    @cython.locals(receive=Receive)
    cdef _wake_if_ready(self, Incoming message)
    cdef _remove(self, Incoming message)
    cdef _repair(self)
    cdef _point(self, Receive receive, Incoming message)
    @cython.locals(receive=Receive)
    cdef _sweep(self)
    cdef _wake_first_of(self, bytes tag)
    cdef _count_received(self, long long nbytes)
    cdef _ask(self, bytes tag)
    cdef _ask_for_any(self)

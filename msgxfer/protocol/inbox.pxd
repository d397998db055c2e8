cimport cython

from msgxfer.payload cimport Target
from msgxfer.protocol.controls cimport Controls
from msgxfer.protocol.incoming cimport Incoming
from msgxfer.protocol.operation cimport Operation

@cython.final
cdef class Receive(Operation):
    cdef readonly long long number
    cdef readonly bytes tag
    cdef readonly Target target
    cdef public Incoming message
    cdef public object refusal
    cdef public bint committed

@cython.final
cdef class Inbox:
    cdef readonly long long buffered, messages_received, bytes_received
    cdef public bint peer_blocked
    cdef readonly bint ended
    cdef Controls _controls
    cdef long long _credit, _owed, _grant_from, _count
    cdef dict _messages, _unclaimed_by_tag, _unpaired, _pairs, _probes
    cdef object _unclaimed
    cdef bint _is_in_order, _is_stale
    cdef set _roused, _pulled
    cdef bytes _pulled_for_any

    cpdef Receive post(self, bytes tag, target)
    cpdef bint is_ready(self, Receive receive)
    cpdef take(self, Receive receive)
    cpdef bint is_first_in_line(self, bytes tag)
    cpdef bint is_sated(self)
    cpdef admit(self, bytes tag, long long cost)
    cpdef release(self, long long cost)
    cpdef count_received(self, long long nbytes)
    cpdef arrive(self, Incoming message)
    cpdef complete(self, Incoming message)
    cdef Incoming _claim(self, bytes tag)
    cdef Receive _earliest_unpaired(self, bytes tag)
    cdef _pair(self, Receive receive, Incoming message)
    @cython.locals(receive=Receive)
    cdef _wake_if_ready(self, Incoming message)
    cdef _remove(self, Incoming message)
    cdef _repair(self)
    cdef _ask(self, bytes tag)

cdef _enqueue(dict queues, bytes tag, entry)
cdef _dequeue(dict queues, bytes tag, entry)

cimport cython

from msgxfer.codec.plans cimport read_plan
from msgxfer.intrinsics cimport has_at
from msgxfer.packing cimport little_endian_at
from msgxfer.payload cimport Landing, Plan, Target
from msgxfer.protocol cimport records
from msgxfer.protocol.inbox cimport Inbox
from msgxfer.protocol.incoming cimport Incoming

cdef unsigned long long _MAX_SIZE
cdef long long _MOST_READS, _PREFIX_BYTES, _MESSAGE, _MOVED, _READ_LIMIT
cdef long long _MAX_TAG_BYTES, _MAX_HEADER_BYTES, _MAX_BODY_BYTES

@cython.final
cdef class Reader:
    cdef public bint stalled
    cdef readonly bint in_message
    cdef public object lane, borrower
    cdef object _wire, _read, _on_control, _retry, _gathered, _header
    cdef public object courier
    cdef readonly long long bytes_moved
    cdef object _moved
    cdef Inbox _inbox
    cdef long long _max_message_size, _count, _chunk_left, _cost, _nbytes, _header_left
    cdef bint _has_prefix
    cdef long long _kind, _tag_size, _body_size, _header_size, _value
    cdef readonly bytes tag
    cdef Incoming _message

    cpdef bint step(self)
    cpdef bint between_messages(self)
    @cython.locals(
        tag_size=cython.longlong,
        payload_at=cython.longlong,
        nbytes=cython.longlong,
        data=bytes,
        plan=Plan,
        is_whole=bint,
        message=Incoming,
        is_wanted=bint,
    )
    cpdef Landing read_for(self, bytes tag, Target target, double patience)
    cdef Landing _hand_over(self, Plan plan, Landing landing)
    @cython.locals(raw=bytes)
    cpdef bint read_prefix(self)
    cdef _parse_prefix(self, bytes raw)
    @cython.locals(size=cython.longlong)
    cdef _check_message(self)
    cdef bytes _gather(self, long long count)
    @cython.locals(size=cython.longlong)
    cdef _begin(self, bytes tag)
    @cython.locals(plan=Plan, nbytes=cython.longlong)
    cdef Plan _plan(self, bytes header)
    cdef _read_body(self, bytes header_part, long long body_size)
    @cython.locals(message=Incoming)
    cdef Incoming _new_message(self, Plan plan, long long chunk_size)
    cdef _arrive(self, Incoming message)
    cdef bint _fill(self, Incoming message, double patience)
    cdef bint _read_payload(self)
    @cython.locals(count=cython.longlong)
    cdef bint _land(self, Incoming message)
    cdef _complete(self, Incoming message)
    cdef _end_message(self)

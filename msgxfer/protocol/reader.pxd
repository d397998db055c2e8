cimport cython

from msgxfer.sink cimport Codec, Plan, Sink, Target
from msgxfer.protocol cimport records
from msgxfer.protocol.call_tags cimport is_answer, is_call, is_free, is_large_request, users_tag
from msgxfer.protocol.inbox cimport Inbox
from msgxfer.protocol.incoming cimport Incoming
from msgxfer.protocol.records cimport check_prefix
from msgxfer.protocol.requests cimport Requests
from msgxfer.system.intrinsics cimport has_at
from msgxfer.system.packing cimport little_endian_at

cdef unsigned long long MAX_SIZE
cdef long long _MOST_SPINS, PREFIX_BYTES, MESSAGE, CHUNK, OFFER, WITHDRAW, WITHDRAW_NESTED
cdef long long READ_LIMIT
cdef long long LABEL_BYTES, NO_LABEL, MAX_HEADER_BYTES, MAX_BODY_BYTES, MAX_CALL_TAG_BYTES

@cython.final
cdef class Reader:
    cdef readonly Incoming current, nested
    cdef readonly long long label, count
    cdef readonly bytes tag
    cdef object _wire, _read, _read_into, _on_control, _retry, _gathered, _shared
    cdef list _channels
    cdef dict _owners, _fields
    cdef Codec _codec
    cdef Inbox _inbox
    cdef Requests _requests
    cdef long long _max_message_size, _payload_left, _spins_left
    cdef bint _has_prefix
    cdef long long _kind, _tag_size, _body_size, _header_size, _value

    cpdef Incoming innermost(self)
    cpdef bint between_messages(self)
    cpdef bint holds_whole_record(self)
    cpdef bint is_stalled(self)
    @cython.locals(data=bytes, lead=bytes, tag=bytes, lead_size=cython.longlong,
                   kind=cython.longlong, tag_size=cython.longlong)
    cpdef bint step(self)
    @cython.locals(
        payload_at=cython.longlong, cost=cython.longlong, data=bytes, sink=Sink,
        is_whole=bint, is_wanted=bint, has_simple_out=bint, label_size=cython.longlong
    )
    cpdef Sink read_for(self, bytes tag, Target target, double patience)
    @cython.locals(raw=bytes)
    cpdef bint read_prefix(self)
    @cython.locals(value=cython.ulonglong)
    cdef _parse_prefix(self, bytes raw)
    @cython.locals(size=cython.longlong)
    cdef _check_message(self)
    cdef bytes _gather(self, long long count)
    @cython.locals(data=bytes)
    cdef bytes _read_if_short(self)
    cdef Plan _plan_in(self, bytes data)
    cdef _queue_whole(self, Plan plan, bytes data)
    @cython.locals(end=Py_ssize_t)
    cdef _read_tag(self, bytes tag)
    @cython.locals(message=Incoming)
    cdef Incoming _begin(self)
    cdef _pass_through(self, long long nbytes, long long cost)
    cdef _arrive(self, Incoming message)
    cdef _vacate(self, Incoming message)
    cdef _read_body(self, Incoming message, bytes header_part)
    cdef bint _fill(self, Incoming message, double patience)
    cdef bint _read_payload(self, Incoming message)
    @cython.locals(count=cython.longlong, stop=cython.longlong)
    cdef bint _copy(self, Incoming message, double patience)
    cdef _complete_if_whole(self, Incoming message)
    cdef _end(self, Incoming message)

cdef Plan _checked(Plan plan, long long nbytes, shared)
cdef long long _label_at(bytes data, Py_ssize_t start) except -1

cimport cython

from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.receiver cimport Receiver
from msgxfer.sync.calls cimport Calls
from msgxfer.sync.pipe_messages cimport as_object, is_plain
from msgxfer.sync.pipe_status cimport Status

cdef object ANY_TAG, PLAIN, is_finalizing

cdef class PipeEnd:
    cdef readonly bint _is_open
    cdef bint _is_readable, _is_writable, _allows_pickle, _is_watched
    cdef int _side, _sending
    cdef object _options, _doorbell, _memory, _lock, _kept, _rings, __weakref__
    cdef dict __dict__
    cdef set _observers
    cdef Status _status
    cdef Calls _calls
    cdef Driver _driver
    cdef Receiver _receiver

    @cython.locals(calls=Calls)
    cdef _send(self, content, tag)
    @cython.locals(calls=Calls)
    cdef tuple _receive(self)
    cdef bint _is_ready(self)
    cdef bint _settle(self)
    cdef _check_open(self)
    cdef _check_readable(self)
    cdef _check_writable(self)
    cdef bint _is_owned(self)
    cdef Calls _own_calls(self)

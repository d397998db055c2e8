# cython: language_level=3
"""The compiled form of `intrinsics.py`."""

from cpython.contextvars cimport PyContext_Enter, PyContext_Exit
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.tuple cimport PyTuple_GetSlice, PyTuple_Size
from libc.string cimport memcmp
from posix.signal cimport sigaction, sigaction_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

import _signal

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from *:
    """
    #ifdef Py_GIL_DISABLED
    #define has_no_owner(o) (__atomic_load_n(&(o)->ob_tid, __ATOMIC_ACQUIRE) == 0)
    #define counts_exactly(o) (_Py_IsOwnedByCurrentThread(o) || has_no_owner(o))
    #else
    #define counts_exactly(o) 1
    #endif
    """
    bint counts_exactly(object)


cpdef unsigned long get_ident() noexcept:
    return PyThread_get_thread_ident()


cpdef double monotonic() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9


cpdef bint has_at(bytes data, bytes part, Py_ssize_t start) except -1:
    if not 0 <= start <= len(data) - len(part):
        return False
    return not memcmp(<char *>data + start, <char *>part, len(part))


cpdef tuple plain_tuple(items):
    return PyTuple_GetSlice(items, 0, PyTuple_Size(items))


cpdef size_t identity(obj) noexcept:
    return <size_t><void *>obj


cpdef run_in(context, function, argument):
    PyContext_Enter(context)
    try:
        function(argument)
    finally:
        PyContext_Exit(context)


cpdef check_signals():
    PyErr_CheckSignals()


cpdef swap_handler(int number, handler):
    # Something like faulthandler may have put itself in front of Python's.
    cdef sigaction_t action
    sigaction(number, NULL, &action)
    _signal.signal(number, handler)
    sigaction(number, &action, NULL)


cpdef yield_core():
    with nogil:
        sched_yield()


def has_exact_count(obj):
    return counts_exactly(obj)

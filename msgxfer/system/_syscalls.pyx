# cython: language_level=3, auto_pickle=False
"""System calls that `os` lacks when Python was built against an old C library, as conda's is."""

from cpython.exc cimport PyErr_SetFromErrno

cdef extern from *:
    """
    #include <errno.h>
    #include <unistd.h>
    #ifdef __linux__
    #include <sys/eventfd.h>
    #include <sys/syscall.h>
    /* The C library's own wrapper came years after the call. 3 is CLOEXEC and ALLOW_SEALING. */
    #define new_memfd(name) ((int)syscall(SYS_memfd_create, name, 3))
    #define new_eventfd() eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
    #else
    #define new_memfd(name) (errno = ENOSYS, -1)
    #define new_eventfd() (errno = ENOSYS, -1)
    #endif
    """
    int new_memfd(const char *)
    int new_eventfd()


cdef int checked(int descriptor) except -1:
    if descriptor < 0:
        PyErr_SetFromErrno(OSError)
    return descriptor


def memfd_create(bytes name):
    return checked(new_memfd(name))


def eventfd():
    return checked(new_eventfd())

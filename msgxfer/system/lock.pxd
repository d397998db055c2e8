cimport cython

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t *mutex, void *attributes)
    int pthread_mutex_trylock(pthread_mutex_t *mutex)
    int pthread_mutex_lock(pthread_mutex_t *mutex)
    int pthread_mutex_unlock(pthread_mutex_t *mutex)

@cython.final
cdef class Lock:
    cdef pthread_mutex_t _mutex
    cdef unsigned long _owner

    cpdef bint try_acquire(self) noexcept
    cpdef acquire(self)
    cpdef release(self)
    cpdef bint is_mine(self) noexcept

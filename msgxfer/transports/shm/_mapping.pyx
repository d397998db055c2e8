# cython: language_level=3, auto_pickle=False
"""A shared mapping that, unlike `mmap.mmap`, doesn't hold a descriptor open."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from libc.stdint cimport uint32_t, uint64_t
from posix.fcntl cimport F_GETFL, O_ACCMODE, O_RDONLY, fcntl
from posix.mman cimport (
    MADV_DONTNEED,
    MAP_FAILED,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    mprotect,
    munlock,
    munmap,
)

cdef extern from * nogil:
    """
    #include <stdint.h>
    #include <sys/mman.h>
    #include <time.h>
    #include <unistd.h>
    #define fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
    #define load_word(word) __atomic_load_n(word, __ATOMIC_RELAXED)
    #define load_bell load_word
    #define store_word(word, value) __atomic_store_n(word, value, __ATOMIC_RELAXED)
    #define count_up(bell) ((void)__atomic_fetch_add(bell, 1, __ATOMIC_SEQ_CST))
    #ifdef __linux__
    #include <sys/syscall.h>
    /* 0 is FUTEX_WAIT and 1 is FUTEX_WAKE. */
    static void futex_wait(uint32_t *bell, uint32_t count, double seconds)
    {
        struct timespec timeout = {(time_t)seconds, (long)((seconds - (time_t)seconds) * 1e9)};
        syscall(SYS_futex, bell, 0, count, &timeout);
    }
    #define futex_wake(bell) ((void)syscall(SYS_futex, bell, 1, INT32_MAX))
    #define remove_pages(start, size) ((void)madvise(start, size, MADV_REMOVE))
    #else
    #define futex_wait(bell, count, seconds) ((void)0)
    #define futex_wake(bell) ((void)0)
    #define remove_pages(start, size) ((void)0)
    #endif
    """
    void fence()
    uint64_t load_word(uint64_t *)
    uint32_t load_bell(uint32_t *)
    void store_word(uint64_t *, uint64_t)
    void count_up(uint32_t *)
    void futex_wait(uint32_t *, uint32_t, double)
    void futex_wake(uint32_t *)
    void remove_pages(void *, size_t)


cdef class Mapping:
    cdef void *start
    cdef readonly Py_ssize_t size
    cdef readonly bint is_private
    cdef bint is_read_only

    def __cinit__(self, int descriptor, Py_ssize_t size):
        # Memory that may only be read is still seen as it changes, but a write stays here.
        self.is_private = fcntl(descriptor, F_GETFL) & O_ACCMODE == O_RDONLY
        cdef int sharing = MAP_PRIVATE if self.is_private else MAP_SHARED
        cdef void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing, descriptor, 0)
        if start == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.start = start
        self.size = size

    def __dealloc__(self):
        if self.start != NULL:
            munmap(self.start, self.size)

    def offset_of(self, array):
        """Where the array's first item lies."""
        cdef Py_buffer view
        PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
        cdef Py_ssize_t offset = <char *>view.buf - <char *>self.start
        PyBuffer_Release(&view)
        return offset

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.size, self.is_read_only, flags)

    def only_watch(self):
        """For a private one: drop any pages of its own, as `mlockall` makes, and refuse writes."""
        self.is_read_only = True
        munlock(self.start, self.size)
        if mprotect(self.start, self.size, PROT_READ) or madvise(
            self.start, self.size, MADV_DONTNEED
        ):
            PyErr_SetFromErrno(OSError)

    def remove_pages(self):
        """Free the memory, however many processes have it mapped. It then reads as zeros."""
        with nogil:
            remove_pages(self.start, self.size)

    def load(self, Py_ssize_t index):
        """Read a 64-bit word. No other access to memory is moved across this, or a `store`."""
        fence()
        cdef uint64_t value = load_word(self.word(index))
        fence()
        return value

    def store(self, Py_ssize_t index, uint64_t value):
        fence()
        store_word(self.word(index), value)
        fence()

    def rings(self, Py_ssize_t index):
        """How often the word has been rung, modulo 2**32."""
        cdef uint32_t count = load_bell(<uint32_t *>self.word(index))
        fence()
        return count

    def ring(self, Py_ssize_t index):
        cdef uint32_t *bell = <uint32_t *>self.word(index)
        count_up(bell)
        futex_wake(bell)

    def wait(self, Py_ssize_t index, uint32_t rings, double seconds):
        """Sleep while the word has been rung that often. It may also return early."""
        cdef uint32_t *bell = <uint32_t *>self.word(index)
        with nogil:
            futex_wait(bell, rings, seconds)
        PyErr_CheckSignals()

    cdef uint64_t *word(self, Py_ssize_t index) except NULL:
        if not 0 <= index < self.size // 8:
            raise IndexError("the word lies outside the mapping")
        return <uint64_t *>self.start + index

# Compiled so that Python runs no signal handler when a blocking send starts the watchdog.

cdef class Watchdog:
    cdef object _socket, _timeout, _on_silence, _timer

cpdef unsigned long get_ident() noexcept
cpdef double monotonic() noexcept
cpdef bint has_at(bytes data, bytes part, Py_ssize_t start) except -1
cpdef tuple plain_tuple(items)
cpdef size_t identity(obj) noexcept
cpdef run_in(context, function, argument)
cpdef check_signals()
cpdef swap_handler(int number, handler)
cpdef yield_core()
